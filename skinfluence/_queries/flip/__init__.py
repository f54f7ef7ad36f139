"""The search for a small set of rows whose removal changes a conclusion."""
