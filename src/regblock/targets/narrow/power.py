"""POWER: AltiVec's `vmsummbm`, and POWER10's `xvi8ger4pp` and `xvbf16ger2pp`."""

from collections.abc import Iterator
from dataclasses import dataclass

from regblock.dtypes import DType
from regblock.lang import Value, Variable, shuffle
from regblock.targets.narrow.portable import (
    BRAIN_PAIRS,
    MIXED_BYTES,
    BrainPairs,
    Dot,
    Narrow,
    Tiles,
    tiles_with,
    word_lanes,
)
from regblock.targets.power import OuterProduct, Paired
from regblock.targets.target import Target

_SUM_OF_BYTES = (
    "(i32x4)__builtin_altivec_vmsummbm((__vector signed char){2}, (__vector unsigned char){1}, (__vector int){0})"
)


@dataclass(frozen=True)
class PairedDot(Dot, Paired):
    pass


@dataclass(frozen=True)
class OuterBrainPairs(Narrow, OuterProduct):
    mnemonic = "xvbf16ger2pp"


@dataclass(frozen=True)
class OuterBytes(Narrow, OuterProduct):
    """The instruction's first operand is the signed one. Giving it the weights leaves the sums transposed."""

    mnemonic = "xvi8ger4pp"

    def accumulate(self, accumulator: Variable[Value], left: Value, right: Value) -> None:
        super().accumulate(accumulator, right, left)

    def extract(self, accumulator: Variable[Value]) -> list[Value]:
        a, b, c, d = super().extract(accumulator)
        picks = [(row, 4 + row) * 2 for row in range(self.rows)]
        return [shuffle(shuffle(a, b, pick), shuffle(c, d, pick), (0, 1, 4, 5)) for pick in picks]


def tiles(target: Target) -> Iterator[Tiles]:
    lanes = word_lanes(target)
    if not isinstance(target.instruction(DType.float32), OuterProduct):
        # Integer instructions reach only 32 of the 64 registers.
        yield tiles_with(target, Dot(DType.int32, lanes, MIXED_BYTES, _SUM_OF_BYTES), rows=6)
        return
    one_row = PairedDot(DType.int32, lanes, MIXED_BYTES, _SUM_OF_BYTES)
    yield tiles_with(target, OuterBytes(DType.int32, lanes, MIXED_BYTES), one_row)
    yield tiles_with(target, *(kind(DType.float32, lanes, BRAIN_PAIRS) for kind in (OuterBrainPairs, BrainPairs)))
