"""Noise models for numeric targets."""
