"""Adapters from scikit-learn estimators and their data to an `Objective`."""
