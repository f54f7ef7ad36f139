"""Comparisons of estimates with exact results."""
