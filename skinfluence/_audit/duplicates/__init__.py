"""Exact and near copies of rows, within the training data and across the split."""
