"""Refits of any estimator by its own ``fit``, evaluated by its own prediction methods."""
