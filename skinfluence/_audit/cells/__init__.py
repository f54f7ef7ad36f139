"""Detection of suspect cells in a table."""
