"""A tap on convolutions.

Left to vmap, a convolution with a weight for each sample becomes one with N groups, in the forward
pass and twice in the backward. Here both run as they do in training, and the weight's gradients
are products with the input's patches.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from fastclip.per_sample._matrix.forms import factor_size
from fastclip.per_sample._matrix.patches import Convolved, Window
from fastclip.per_sample._taps.tracker import Tracker, is_batched, is_dense
from fastclip.per_sample._taps.uses import OtherUse, ProductUse, Use

_Sizes = int | Sequence[int]


def _each(sizes: _Sizes, dims: int) -> tuple[int, ...]:
    listed = (sizes,) if isinstance(sizes, int) else tuple(sizes)
    return listed * dims if len(listed) == 1 else listed


def _window(
    kernel: Sequence[int], stride: _Sizes, padding: _Sizes | str, dilation: _Sizes, groups: int
) -> Window:
    gaps = _each(dilation, len(kernel))
    if padding == "same":
        totals = [gap * (size - 1) for gap, size in zip(gaps, kernel, strict=True)]
        pairs = [(total // 2, (total + 1) // 2) for total in totals]
    else:
        pairs = [(p, p) for p in _each(0 if isinstance(padding, str) else padding, len(kernel))]
    margins = tuple(margin for pair in reversed(pairs) for margin in pair)
    return Window(tuple(kernel), _each(stride, len(kernel)), gaps, margins, groups)


def convolution(
    convolve: Callable[..., Tensor],
    tracker: Tracker,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _Sizes = 1,
    padding: _Sizes | str = 0,
    dilation: _Sizes = 1,
    groups: int = 1,
) -> Tensor | None:
    """Tap ``convolve``, one of ``F.conv1d``, ``F.conv2d`` and ``F.conv3d``, or return None."""
    ref, bias_ref = tracker.find(weight), tracker.find(bias)
    dims = weight.dim() - 2
    if ref is None or not is_dense(input) or input.numel() == 0 or weight.is_complex():
        return None
    if input.dim() - dims not in (1, 2) or (bias is not None and is_batched(bias)):
        return None
    lowered = tracker.lower(input, "a convolution, as its input")
    x = lowered.reshape(-1, *lowered.shape[-dims - 1 :])
    result = convolve(x, weight, bias, stride, padding, dilation, groups)
    saved, place = tracker.save(lowered, result.dtype), tracker.place
    window = _window(weight.shape[2:], stride, padding, dilation, groups)
    inputs_shape = (tracker.samples, len(x) // tracker.samples, *x.shape[1:])
    grads_shape = (*inputs_shape[:2], len(weight), result.shape[2:].numel())
    own_bias = None if bias_ref is None else bias_ref.position
    size = factor_size(grads_shape[1] * grads_shape[3], weight.shape, groups)
    tracker.expect_factors(ref.position, size, (x.numel() + result.numel()) // tracker.samples)

    def read(grad: Tensor) -> Iterator[tuple[int, Use]]:
        grads = place(grad).view(grads_shape)
        if own_bias is not None:
            yield own_bias, OtherUse(grads.sum((1, 3)), "a convolution", ref.position)
        factors = Convolved(grads, place(saved()).view(inputs_shape), window)
        yield ref.position, ProductUse(factors, transposed=False, bias=own_bias)

    result = tracker.tape.tap(result, (x, bias if own_bias is None else None), read)
    return tracker.lift(result.view(*lowered.shape[: -dims - 1], *result.shape[1:]))
