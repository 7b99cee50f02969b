"""Several ranks together."""
