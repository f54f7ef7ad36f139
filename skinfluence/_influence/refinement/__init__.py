"""Replace estimates by refits until a result meets its tolerance."""
