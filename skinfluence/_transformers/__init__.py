"""How the fitted transformers of a pipeline depend on the training rows."""
