"""Every private name of torch that this package uses.

Where one is missing, ``missing`` lists it and a harmless stand-in takes its place. ``jacobian``
then takes one plain backward pass a sample, which needs none of them.
"""

from __future__ import annotations

import contextlib
import operator
from typing import Any

import torch
from torch import nn

missing: list[str] = []


def _find(path: str, stand_in: Any = None) -> Any:
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        missing.append(f"torch.{path}")
        return stand_in


def _constant(value: Any) -> Any:
    return lambda *_: value


# The passage between vmap's tensors and the ordinary ones that they wrap.
is_batched = _find("_C._functorch.is_batchedtensor", _constant(False))
get_unwrapped = _find("_C._functorch.get_unwrapped")
get_batch_dim = _find("_C._functorch.maybe_get_bdim")
add_batch_dim = _find("_C._functorch._add_batch_dim")
remove_batch_dim = _find("_C._functorch._remove_batch_dim")
current_level = _find("_C._functorch.maybe_current_level", _constant(None))
outside_transforms = _find("_C._DisableFuncTorch", contextlib.nullcontext)

# Operations that the recorder must recognise.
weight_norm = _find("_weight_norm")
is_all_true = _find("_is_all_true")

# What autograd knows of a tensor.
view_base = _find("Tensor._base.__get__", _constant(None))
version = _find("Tensor._version.__get__", _constant(0))
gradient_hooks = _find("Tensor._backward_hooks.__get__", _constant(None))
saved_tensor_hooks = _find("_C._autograd._top_saved_tensors_default_hooks", _constant(None))

compile_callback = _find("_C._dynamo.eval_frame.get_eval_frame_callback", _constant(None))
BatchNorm = _find(
    "nn.modules.batchnorm._BatchNorm",
    (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
)
