"""Gradients that are spread over ranks. It loads on first use, since DTensor is slow to import."""
