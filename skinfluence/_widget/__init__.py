"""Reviewing suspect labels in a notebook, one row at a time."""
