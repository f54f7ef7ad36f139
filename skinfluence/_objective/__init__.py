"""The objective that every supported estimator minimises, and its perturbations."""
