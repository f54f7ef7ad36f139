"""Influence per feature of a training row."""
