"""Index of public names."""
