"""A trace as files that other programs read."""
