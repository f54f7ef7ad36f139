"""Aggregation of the votes of several annotators."""
