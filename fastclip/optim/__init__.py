"""torch's Adam, AdamW and SGD, with the clip inside the step."""

from fastclip.optim._optimizers import SGD, Adam, AdamW

__all__ = ["SGD", "Adam", "AdamW"]
