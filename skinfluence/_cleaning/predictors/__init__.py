"""Out-of-sample predictions against which labels are scored."""
