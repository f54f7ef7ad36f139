"""Tree ensembles as features of a linear model."""
