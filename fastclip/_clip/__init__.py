"""The functions that read or rewrite gradients, and take no step."""
