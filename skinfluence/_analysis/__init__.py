"""The state of a fitted explainer, and the functionals that queries evaluate on it."""
