"""General-purpose utilities that do not depend on any estimator."""
