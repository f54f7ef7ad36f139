"""`audit_data`: every check of the training data in one call, ranked by exact refits."""
