"""Per-sample gradients of awkward models, each beside its reference."""
