"""From a fitted estimator to the objective that it minimizes."""
