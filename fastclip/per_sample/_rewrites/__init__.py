"""Other spellings of the operations that vmap runs slowly, wrongly or not at all."""
