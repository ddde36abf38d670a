"""One list of tensors, shared among several back ends or devices."""

import torch
from torch import Tensor

from fastclip._backends.batch import Batch, Request, join_norms, to_device, widest
from fastclip._backends.reference import norm_dtype


class MixedBatch(Batch):
    def __init__(self, parts: list[tuple[Batch, list[int]]], device: torch.device) -> None:
        """``parts`` pairs each batch with the positions of its tensors in the whole list."""
        self.parts = [batch for batch, _ in parts]
        self.positions = [positions for _, positions in parts]
        self.device = device
        self.dtype = norm_dtype([batch.dtype for batch in self.parts])

    def _here(self, result: Tensor) -> Tensor:
        return to_device(result.to(widest(self.device)), self.device)

    def reduce(self, request: Request) -> Tensor:
        norms = [self._here(batch.reduce(request)) for batch in self.parts]
        return join_norms(torch.stack(norms), request.order)

    def stats(self) -> Tensor:
        rows = torch.cat([self._here(batch.stats()) for batch in self.parts])
        positions = torch.tensor([i for part in self.positions for i in part], device="cpu")
        return rows[to_device(positions.argsort(), self.device)]

    def transform(self, request: Request) -> None:
        for batch in self.parts:
            batch.transform(request)
