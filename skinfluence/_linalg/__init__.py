"""Exact and approximate inverses of the Hessian, and their costs."""
