"""The remainder byte, random rounding and 8-bit slots in torch's operations: csrc/storage.h, which
explains them. Bits are held as int32, whose sums and products wrap around."""

import torch
from torch import Tensor

BLOCK = 32
_SIGN = -(1 << 31)
_NAN = 0x7FC00000


def _bits(x: Tensor) -> Tensor:
    return torch.where(x == x, x.view(torch.int32), _NAN)


def _mixed(x: Tensor) -> Tensor:
    x = (x ^ (x >> 16 & 0xFFFF)) * (0x85EBCA6B - 2**32)
    x = (x ^ (x >> 13 & 0x7FFFF)) * (0xC2B2AE35 - 2**32)
    return x ^ (x >> 16 & 0xFFFF)


def stream_of(steps: Tensor, place: int | Tensor, offset: int) -> Tensor:
    first_pair = (offset // 2 - _SIGN) % 2**32 + _SIGN
    return _mixed(_mixed(steps.view(torch.int32)) + (place & 0xFFFF) + 1) + first_pair


def noise_of(stream: Tensor, index: Tensor) -> Tensor:
    """16 random bits for the elements at ``index``."""
    return _mixed(stream + (index >> 1)) >> ((index & 1) << 4) & 0xFFFF


def joined(weight: Tensor, remainder: Tensor) -> Tensor:
    """The float32 number that a 16-bit weight and its remainder stand for."""
    alone, rest = weight.float(), remainder.int()
    if weight.dtype == torch.bfloat16:
        rest = torch.where(alone + alone != alone, rest << 8, 0)
        return (alone.view(torch.int32) + rest).view(torch.float32)
    size = (((weight.view(torch.int16).int() & 0x7FFF) << 13) + (rest << 5)).clamp(min=0)
    small = (size + (113 << 23)).view(torch.float32) - 2.0**-14
    finite = torch.where(size < 1 << 23, small, (size + (112 << 23)).view(torch.float32))
    return torch.where(alone.isfinite(), finite.copysign(alone), alone)


def parted(x: Tensor, noise: Tensor | int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A weight of ``dtype`` and its remainder."""
    word = _bits(x)
    if dtype == torch.float16:
        size = x.abs().clamp(max=2.0**16)
        small = (size + 2.0**-14).view(torch.int32) - (113 << 23)
        own = torch.where(size < 2.0**-14, small, size.view(torch.int32) - (112 << 23))
        word = torch.where(x == x, own << 3, 0x7E000000) | (word & _SIGN)
    word = word + ((noise >> 8) + 0x8000)
    return (word >> 16).short().view(dtype), ((word >> 8 & 0xFF) - 128).to(torch.int8)


def remainder_of(master: Tensor, dtype: torch.dtype) -> Tensor:
    """What is left of a float32 copy beside the weight that it rounds to."""
    weight, remainder = parted(master, 0x8000, dtype)
    # A tie has gone away from zero here, and the weight's own may have gone the other way.
    return torch.where(weight == master.to(dtype), remainder, 127)


def master_of(weight: Tensor, remainder: Tensor) -> Tensor:
    """A float32 copy that rounds to ``weight``, which a tie might not."""
    return joined(weight, remainder.clamp(min=-127))


def rounded_at_random(x: Tensor, noise: Tensor) -> Tensor:
    return (_bits(x) + noise >> 16).short().view(torch.bfloat16)


def _code(*, squares: bool) -> tuple[int, int]:
    """The top code, and the depth of the knee."""
    return (255, 12 * 128) if squares else (127, 4 * 128)


def code_dtype(*, squares: bool) -> torch.dtype:
    return torch.uint8 if squares else torch.int8


def in_blocks(x: Tensor) -> Tensor:
    """In the order of its dimensions, filled up with zeros."""
    return torch.nn.functional.pad(x.reshape(-1), (0, -x.numel() % BLOCK)).view(-1, BLOCK)


def _shaped(blocks: Tensor, like: Tensor) -> Tensor:
    return blocks.view(-1)[: like.numel()].view(like.shape)


def decoded(codes: Tensor, scales: Tensor, *, squares: bool) -> Tensor:
    """As bfloat16, which is exact."""
    top, knee = _code(squares=squares)
    code = in_blocks(codes).short()
    steps = top - code.abs()
    size = (scales.short() << 7)[:, None] - torch.maximum(steps << 3, (steps << 5) - 3 * knee)
    bits = size.clamp(min=0) * (code != 0) | (code & -(1 << 15))
    return _shaped(bits, codes).view(torch.bfloat16)


def encoded(values: Tensor, noise: Tensor | None, *, squares: bool) -> tuple[Tensor, Tensor]:
    """The codes and the scales for bfloat16 ``values``. Without noise, they are the nearest."""
    top, knee = _code(squares=squares)
    deepest = (top - 1) * 32 - 3 * knee
    bits = in_blocks(values.view(torch.int16))
    size = bits & 0x7FFF
    scales = size.amax(1).clamp(max=0x7F80) + 127 >> 7
    above = (scales << 7)[:, None]
    held = (above - size).clamp(0, deepest)
    carry = 16 if noise is None else in_blocks((noise * 40503 >> 11 & 31).short())
    code = top - (torch.minimum(held << 2, held + 3 * knee) + carry >> 5)
    if squares:
        code = code * (size != 0)
    else:
        code = torch.where(bits < 0, -code, code) * (above - size < above.clamp(max=deepest + 1))
    return _shaped(code, values).to(code_dtype(squares=squares)), scales.to(torch.uint8)


def is_in_step(codes: Tensor, *, squares: bool) -> Tensor:
    """Whether each block is zero or reaches the octave under its top, as `encoded` leaves it."""
    largest = in_blocks(codes).short().abs().amax(1)
    return (largest == 0) | (largest >= _code(squares=squares)[0] - 16)
