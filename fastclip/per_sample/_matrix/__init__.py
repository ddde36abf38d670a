"""H as a row of blocks, and its algebra. `rat` and `natural` are built on this."""
