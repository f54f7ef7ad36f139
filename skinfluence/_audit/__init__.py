"""Checks of a training set: its cells, its duplicates and its harmful slices."""
