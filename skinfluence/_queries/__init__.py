"""The queries behind the explainer's public methods."""
