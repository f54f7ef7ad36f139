"""Displays: ``from_explainer`` computes, the object stores arrays, ``plot`` draws."""
