"""First-order and Newton estimates of each perturbation's parameter change."""
