"""How weights and slots are kept between steps: csrc/storage.h in Triton, which explains it."""

import triton
import triton.language as tl

# The forms.
PLAIN = tl.constexpr(0)
MASTER = tl.constexpr(1)
REMAINDER = tl.constexpr(2)
CODED = tl.constexpr(3)

BLOCK = tl.constexpr(32)


@triton.constexpr_function
def roughness_of(form: int, dtype: int) -> float:
    return ((0.0625, 0.0625, 2.0**-24, 2.0**-53)[dtype], 2.0**-24, 0.0625, 0.25)[form]


@triton.jit
def mixed(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def stream_of(steps: tl.tensor, place: tl.tensor, first_pair: tl.tensor) -> tl.tensor:
    start = mixed(steps.to(tl.uint32, bitcast=True)) + (place.to(tl.uint32) & 0xFFFF) + 1
    return mixed(start) + first_pair.to(tl.uint32)


@triton.jit
def noise_of(stream: tl.tensor, at: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """16 random bits for each element of a tile that starts at an even ``at``."""
    first = stream + (at >> 1).to(tl.uint32)
    if COUNT > 0:
        bits = mixed(first + tl.arange(0, COUNT // 2).to(tl.uint32))
        return tl.interleave(bits & 0xFFFF, bits >> 16)
    else:  # A thread's elements are not neighbours.
        index = in_blocks(tl.arange(0, -COUNT)).to(tl.uint32)
        return mixed(first + (index >> 1)) >> ((index & 1) << 4) & 0xFFFF


@triton.jit
def noise_at(stream: tl.tensor, at: tl.tensor) -> tl.tensor:
    """The same for elements anywhere."""
    return mixed(stream + (at >> 1).to(tl.uint32)) >> ((at & 1) << 4).to(tl.uint32) & 0xFFFF


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def bits_of(x: tl.tensor) -> tl.tensor:
    return tl.where(x == x, x.to(tl.uint32, bitcast=True), 0x7FC00000)


@triton.jit
def joined(weight: tl.tensor, remainder: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """From the weight's 16 bits and the remainder's 8."""
    word = weight.to(tl.int32) << 16
    rest = remainder.to(tl.int8, bitcast=True).to(tl.int32)
    if HALF:
        own = (word & 0x7FFF0000) >> 3
        size = tl.maximum(own + (rest << 5), 0)
        small = (as_float(size + (113 << 23)) - 2.0**-14).to(tl.int32, bitcast=True)
        finite = tl.where(size < 1 << 23, small, size + (112 << 23))
        return as_float(tl.where(own < 31 << 23, finite, own | 0x7F800000) | (word >> 31 << 31))
    else:
        alone = as_float(word)
        return as_float(word + tl.where(alone + alone != alone, rest << 8, 0))


@triton.jit
def parted(x: tl.tensor, noise: tl.tensor, HALF: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if HALF:
        bits = x.to(tl.uint32, bitcast=True)
        size = tl.minimum(bits & 0x7FFFFFFF, 143 << 23)
        small = (as_float(size) + 2.0**-14).to(tl.uint32, bitcast=True) - (113 << 23)
        own = tl.where(size < 113 << 23, small, size - (112 << 23))
        word = tl.where(x == x, own << 3, 0x7E000000) | (bits >> 31 << 31)
    else:
        word = bits_of(x)
    word += (noise >> 8) + 0x8000
    return (word >> 16).to(tl.uint16), ((word >> 8) ^ 0x80).to(tl.uint8)


@triton.jit
def rounded_at_random(x: tl.tensor, noise: tl.tensor) -> tl.tensor:
    """The bits of a bfloat16."""
    return (bits_of(x) + noise) >> 16


@triton.jit
def in_blocks(x: tl.tensor) -> tl.tensor:
    return tl.reshape(x, (x.numel // BLOCK, BLOCK))


@triton.jit
def decoded(byte: tl.tensor, scales: tl.tensor, SQUARES: tl.constexpr) -> tl.tensor:
    TOP: tl.constexpr = 255 if SQUARES else 127
    KNEE: tl.constexpr = (12 if SQUARES else 4) * 128
    code = in_blocks(byte if SQUARES else byte.to(tl.int8, bitcast=True)).to(tl.int32)
    steps = TOP - tl.abs(code)
    size = (scales.to(tl.int32) << 7)[:, None] - tl.maximum(steps << 3, (steps << 5) - 3 * KNEE)
    word = tl.where(code != 0, tl.maximum(size, 0), 0) << 16
    return tl.reshape(as_float(word | (code >> 31 << 31)), byte.shape)


@triton.jit
def encoded(
    bits: tl.tensor, noise: tl.tensor, SQUARES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The codes and the scales for bfloat16's ``bits``."""
    TOP: tl.constexpr = 255 if SQUARES else 127
    KNEE: tl.constexpr = (12 if SQUARES else 4) * 128
    DEEPEST: tl.constexpr = (TOP - 1) * 32 - 3 * KNEE
    value = in_blocks(bits).to(tl.int32)
    size = value & 0x7FFF
    scales = tl.minimum((tl.max(size, 1) + 127) >> 7, 255)
    top = (scales << 7)[:, None]
    held = tl.minimum(tl.maximum(top - size, 0), DEEPEST)
    carry = (in_blocks(noise) * 40503 >> 11 & 31).to(tl.int32)
    fine = tl.minimum(held << 2, held + 3 * KNEE) + carry
    code = TOP - (fine >> 5)
    if SQUARES:
        code = tl.where(size != 0, code, 0)
    else:
        code = tl.where(top - size < tl.minimum(top, DEEPEST + 1), code, 0)
        code = tl.where(value > 0x7FFF, -code, code)
    return tl.reshape(code.to(tl.uint8), bits.shape), scales
