"""Detection of wrong class labels and numeric targets, and training on the cleaned data."""
