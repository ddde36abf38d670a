"""The small case that the policy's tests share: two weights at zero, and a gradient of [3, 4]."""

import torch
from torch import nn

THREE_FOUR = torch.tensor([3.0, 4.0])


class Pair(nn.Module):
    """Its output's gradient is its input."""

    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(2, dtype=dtype))

    def forward(self, grad=THREE_FOUR):
        return (self.weight.float() * torch.as_tensor(grad)).sum()


def assert_at(model, expected):
    weight = next(iter(model.parameters())).detach()
    torch.testing.assert_close(weight, torch.tensor(expected).to(weight.dtype))


class OnDevice(torch.Tensor):
    is_cpu = False


def step_as_on_a_gpu(clipper):
    """The host may then not read whether the step is skipped."""
    result = clipper.clip_()
    report = result._report
    result._findings = report._replace(found_inf=report.found_inf.as_subclass(OnDevice))
    clipper.step(result)
