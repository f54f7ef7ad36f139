"""Exact refits of the convex model."""
