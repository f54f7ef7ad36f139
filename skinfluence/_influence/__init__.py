"""The effect of training data perturbations on the optimum: estimates, refits and refinement."""
