"""What decides a step: limits, thresholds, skips and the loss scale, and its result."""
