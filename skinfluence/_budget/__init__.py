"""Limits on the floating-point operations that each purpose may use."""
