"""64-bit Arm's NEON."""

from collections.abc import Iterator
from dataclasses import dataclass

from regblock.dtypes import DType
from regblock.lang import Pointer, TileInstruction, Value, shuffle, whole
from regblock.targets.fixed import FixedLanes, FixedTarget


@dataclass(frozen=True)
class ByLane(TileInstruction):
    """`fmla` by element: one load of a packed left operand serves four rows."""

    left_rows = 4

    def load_left(self, rows: list[Pointer]) -> Iterator[Value]:
        for row in rows[:: self.left_rows]:
            four = row[whole(self.lanes)]
            yield from (shuffle(four, four, [lane] * 4) for lane in range(4))


@dataclass(frozen=True)
class NeonLanes(FixedLanes):
    has_float16_type = True
    has_float_extremes = True


class Neon(FixedTarget):
    vector_bytes = 16
    lanes_class = NeonLanes

    def instruction(self, dtype: DType) -> TileInstruction:
        return ByLane(dtype, self.vector(dtype, 1)) if dtype is DType.float32 else self.row_instruction(dtype)
