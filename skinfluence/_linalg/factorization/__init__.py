"""Exact factorizations of the Hessian."""
