"""The logistic function, as cheaply as full precision allows: SiLU follows most layers of many image models."""

from math import log

from regblock.dtypes import DType
from regblock.kernels import math
from regblock.lang import Value, machine, multiply_add, reinterpret

# The series of r * coth(r / 2) in the square of r. For |r| < ln 2 / 2, the next term changes exp(r) by under 2e-8.
_EVEN = (2.0, 1 / 6, -1 / 360)
# A sum with this rounds the other term to an integer, and its low bits are then the exponent of that power of two.
_BIASED_ROUNDER = 1.5 * 2**23 + 127


def sigmoid(x: Value) -> Value:
    """With `-x = n ln 2 + r`, `exp(r)` is `(even + r) / (even - r)`, whose division merges with the function's own.

    At the lower limit 2 ** n is infinite, so the result is exactly 0. `r` needs a fused multiply-add.
    """
    if x.dtype is not DType.float32 or not machine().registers.fuses:
        return math.sigmoid(x)
    x = math.clamp(x, -128 * log(2), 32.0)
    rounded = multiply_add(x, -1 / log(2), _BIASED_ROUNDER)
    minus_r = multiply_add(rounded - _BIASED_ROUNDER, log(2), x)
    even = math.polynomial(minus_r * minus_r, _EVEN)
    scale, below = reinterpret(reinterpret(rounded, DType.int32) << 23, DType.float32), even + minus_r
    return below / multiply_add(scale, even - minus_r, below)
