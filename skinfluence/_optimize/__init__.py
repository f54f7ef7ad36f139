"""Optimizers that minimize an objective, or a batch of perturbed objectives."""
