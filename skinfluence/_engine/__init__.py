"""Results for the whole estimator: the model's estimates, the transformers' effect, and refits."""
