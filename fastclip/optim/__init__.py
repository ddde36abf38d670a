"""torch's Adam, AdamW and SGD with the clip inside the step, and RAT."""

from fastclip.optim._optimizers import SGD, Adam, AdamW
from fastclip.optim._rat import RAT

__all__ = ["RAT", "SGD", "Adam", "AdamW"]
