"""The callback for the Trainer of the `lightning` package."""

from lightning.pytorch import Callback

from fastclip.integrations._lightning import LightningTakeover

__all__ = ["ClipCallback"]


class ClipCallback(LightningTakeover, Callback):  # type: ignore[misc]
    __doc__ = str(LightningTakeover.__doc__)
