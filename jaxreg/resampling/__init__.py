"""Many fits of the same rows: the bootstrap and cross-validation."""
