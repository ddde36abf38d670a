"""The public classes."""

import torch

from fastclip.optim._base import ClippingOptimizer

_ARGUMENTS = """

    It takes torch's arguments, and these by keyword. Any of ``max_norm``, ``clip_value``,
    ``skip_above`` and ``max_skips`` makes it measure each step, and skip one that is not finite.

    Args:
        max_norm: the limit on the norm of all the gradients: a number, a one-element tensor that
            is read at each step, a :class:`fastclip.Percentile` or a :class:`fastclip.ZScore`.
        norm_type: the order of the norm.
        clip_value: the largest magnitude of an element, applied before the norm.
        skip_above: a limit of the same kinds as ``max_norm``. A step above it is skipped.
        max_skips: more skipped steps in a row than this raise ``RuntimeError``. Without it, the
            50th in a row warns.
        process_group: ranks that hold disjoint parameters. Pass none under DDP or FSDP2.
        master_weights: keep float32 state and a float32 copy for each 16-bit parameter.

    Example:
        >>> optimizer = fastclip.optim.{name}(model.parameters(), lr=1e-3, max_norm=1.0)
        >>> loss.backward()
        >>> optimizer.step()
        >>> optimizer.last_clip.total_norm
    """


class Adam(ClippingOptimizer, torch.optim.Adam):
    __doc__ = ":class:`torch.optim.Adam`, which also clips." + _ARGUMENTS.format(name="Adam")


class AdamW(ClippingOptimizer, torch.optim.AdamW):
    __doc__ = ":class:`torch.optim.AdamW`, which also clips." + _ARGUMENTS.format(name="AdamW")


class SGD(ClippingOptimizer, torch.optim.SGD):
    __doc__ = ":class:`torch.optim.SGD`, which also clips." + _ARGUMENTS.format(name="SGD")


class RMSprop(ClippingOptimizer, torch.optim.RMSprop):
    __doc__ = ":class:`torch.optim.RMSprop`, which also clips." + _ARGUMENTS.format(name="RMSprop")


class Adagrad(ClippingOptimizer, torch.optim.Adagrad):
    __doc__ = ":class:`torch.optim.Adagrad`, which also clips." + _ARGUMENTS.format(name="Adagrad")
