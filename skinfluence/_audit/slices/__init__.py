"""The search for readable subsets of the training data that raise the validation loss."""
