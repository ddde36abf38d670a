"""Running ``fn``, and gathering what the taps read into a Jacobian."""
