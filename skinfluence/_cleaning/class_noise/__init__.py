"""Noise models for class labels."""
