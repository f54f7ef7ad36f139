"""The transformers of a fitted pipeline, as a graph."""
