"""Column scalers that are refitted as part of the objective."""
