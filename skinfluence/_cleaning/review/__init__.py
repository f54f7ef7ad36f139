"""Reviewed labels, and the posterior update from them."""
