"""torch's optimizers with the clip inside the step, and RAT."""

from fastclip.optim._optimizers import SGD, Adagrad, Adam, AdamW, RMSprop
from fastclip.optim._rat import RAT

__all__ = ["RAT", "SGD", "Adagrad", "Adam", "AdamW", "RMSprop"]
