"""Places in the autograd graph where a layer's per-sample gradients can be read."""
