"""What each target spells in its own way: partial vectors, and conversions."""

import numpy as np

from regblock.dtypes import DType
from regblock.graph import build
from tests.support.devices import on_every_target
from tests.support.graphs import compiled, spec

TYPES = ("uint8", "int16", "float32", "int64")
CASTS = [("int32", "float32"), ("uint32", "float32"), ("float32", "int32"), ("float32", "uint32")]


@on_every_target
def test_every_partial_length_and_whole_range_conversions(device):
    def graph(*inputs):
        casts = [build.cast(x, DType[to]) for x, (_, to) in zip(inputs[len(TYPES) :], CASTS, strict=True)]
        return [build.add(x, x) for x in inputs[: len(TYPES)]] + casts

    run = compiled(device, graph, *(spec(("n",), dtype) for dtype in (*TYPES, *(source for source, _ in CASTS))))
    random = np.random.default_rng(0)
    for length in [*range(35), 2000]:
        plain = [random.integers(1, 30000, length).astype(dtype) for dtype in TYPES]
        signed = random.integers(-(2**31), 2**31, length) >> random.integers(0, 31, length)
        fractions = signed * 0.999
        wide = [signed.astype("i4"), signed.astype("u4"), fractions.astype("f4"), (2 * abs(fractions)).astype("f4")]
        expected = [x + x for x in plain] + [x.astype(to) for x, (_, to) in zip(wide, CASTS, strict=True)]
        for actual, exact in zip(run(*plain, *wide), expected, strict=True):
            assert np.array_equal(actual, exact), (length, exact.dtype)
