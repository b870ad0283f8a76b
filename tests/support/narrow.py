"""Targets with their narrow extensions, and integer operands."""

import numpy as np

from regblock.targets.registry import LISTINGS
from tests.support.devices import on_targets

EXTENDED = ["avx2+avx_vnni", "avx512+avx512_vnni", "neon+dotprod", "neon+i8mm"]
on_narrow_targets = on_targets(*(each.name for each in LISTINGS if each.name != "nnpa"), *EXTENDED)


def integers(dtype, *shape):
    """Over the type's whole range."""
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, endpoint=True)
