"""RISC-V Vector: `vwmacc.vx`, and Zvfh's `vfwmacc.vf`. Both take operands of half the sums' width."""

from collections.abc import Iterator
from dataclasses import dataclass

from regblock.dtypes import DType, Product
from regblock.lang import Pointer, Value, Variable, dynamic, lane_count, reinterpret
from regblock.lang.ir import Opaque
from regblock.lang.operations import intrinsic
from regblock.targets.narrow.portable import WIDENED, Narrow, Tiles, Widening, tiles_with, word_lanes
from regblock.targets.target import Target


def _accumulate(name: str, accumulator: Variable[Value], left: Value, right: Value) -> None:
    sums = accumulator.get()
    assert sums.span is not None
    operands = (sums, left, right, dynamic(lane_count(sums.span.lanes)))
    accumulator.set(intrinsic(f"__riscv_{name}({{0}}, {{1}}, {{2}}, {{3}})", sums.type, *operands, span=sums.span))


@dataclass(frozen=True)
class WideningIntegers(Widening):
    def accumulate(self, accumulator: Variable[Value], left: Value, right: Value) -> None:
        _accumulate("vwmacc", accumulator, left, right)


@dataclass(frozen=True)
class WideningHalves(Narrow):
    """The product of two float16 is exact in float32, so this equals the float32 product of the widened operands."""

    def load_left(self, rows: list[Pointer]) -> Iterator[Value]:
        return (intrinsic("*(_Float16 *){0}", Opaque("_Float16"), row) for row in rows)

    def load_right(self, row: Pointer, vectors: int) -> Iterator[Value]:
        for bits in super().load_right(row.cast(DType.uint16), vectors):
            yield reinterpret(bits, DType.float16)

    def accumulate(self, accumulator: Variable[Value], left: Value, right: Value) -> None:
        _accumulate("vfwmacc", accumulator, left, right)


def tiles(target: Target) -> Iterator[Tiles]:
    lanes = word_lanes(target)
    yield tiles_with(target, WideningIntegers(DType.int32, lanes, WIDENED))
    if "zvfh" in target.extensions:
        halves = Product(DType.float16, DType.float16, DType.float32)
        yield tiles_with(target, WideningHalves(DType.float32, lanes, halves))
