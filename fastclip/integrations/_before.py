"""The model as it was before a step's batches, for undoing a skip and for noticing a stray step."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import Module

from fastclip._torch import local

_Key = tuple[Module, str]


def _buffers(modules: list[Module]) -> dict[tuple[object, ...], dict[_Key, Tensor]]:
    """Those that a bad batch can spoil, by kind. Norm layers' have kinds of their own."""
    kinds: dict[tuple[object, ...], dict[_Key, Tensor]] = {}
    for module in modules:
        is_norm = hasattr(module, "running_mean")
        for name, buffer in module.named_buffers(recurse=False):
            own = local(buffer).detach()
            is_dense = own.layout == torch.strided and not (own.is_meta or 0 in own.stride())
            if is_dense and (is_norm or (own.is_floating_point() and own.itemsize > 1)):
                kinds.setdefault((is_norm, own.device, own.dtype), {})[module, name] = own
    return kinds


def _joined(buffers: dict[_Key, Tensor]) -> Tensor:
    return torch.cat([each.reshape(-1) for each in buffers.values()])


def _shapes(buffers: dict[_Key, Tensor]) -> list[tuple[_Key, torch.Size]]:
    return [(key, each.shape) for key, each in buffers.items()]


def _corner(weight: Tensor) -> Tensor:
    own = local(weight).detach()
    return own[(slice(4),) * own.dim()]


class Before:
    def __init__(self, model: Module, parameters: list[Tensor]) -> None:
        self.modules = [each for each in model.modules() if list(each.buffers(recurse=False))]
        self.buffers: dict[tuple[object, ...], tuple[object, Tensor]] = {}
        plain = [p for p in parameters if type(local(p).detach()) is Tensor and not p.is_sparse]
        self.probes = [each for each in plain if each.requires_grad and local(each).numel()][-2:]
        self.corners: list[Tensor] = []

    def take(self, *, anew: bool = False) -> None:
        """Call this before each batch. The buffers are those from before a step's first."""
        self.corners = [_corner(each).clone() for each in self.probes]
        if anew or not self.buffers:
            kinds = _buffers(self.modules).items()
            self.buffers = {kind: (_shapes(each), _joined(each)) for kind, each in kinds}

    def weights_moved(self) -> bool:
        """Whether they have, with no step of ours."""
        pairs = zip(self.probes, self.corners, strict=False)
        return not all(_corner(now).allclose(old, 0, 0, equal_nan=True) for now, old in pairs)

    def undo(self) -> None:
        self.finish(torch.tensor(True, device="cpu"))

    def undo_if_spoiled(self) -> None:
        """For a batch that has no gradient to be judged by. It waits for the device."""
        spoiled = any((old.isfinite() & ~now.isfinite()).any() for *_, old, now in self._kinds())
        self.finish(torch.tensor(spoiled, device="cpu"))

    def _kinds(self) -> Iterator[tuple[bool, list[Tensor], Tensor, Tensor]]:
        """Whether they are norm layers', the buffers, and their values before and now."""
        for kind, buffers in _buffers(self.modules).items() if self.buffers else ():
            if kind in self.buffers and self.buffers[kind][0] == _shapes(buffers):
                yield bool(kind[0]), [*buffers.values()], self.buffers[kind][1], _joined(buffers)

    def finish(self, skipped: Tensor) -> None:
        """After a skip, norm layers get their statistics back, and other buffers lose any NaN.

        The rest of those is left, since it may be a cache that has grown.
        """
        for is_norm, owns, old, now in () if skipped.is_cpu and not skipped else self._kinds():
            undone = skipped.to(now.device) & (True if is_norm else ~now.isfinite())
            parts = torch.where(undone, old, now).split([each.numel() for each in owns])
            torch._foreach_copy_(owns, list(map(Tensor.view_as, parts, owns)))
        self.buffers, self.corners = {}, []
