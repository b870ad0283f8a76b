"""Tile instructions, and the register tiles made of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from regblock.dtypes import DType
from regblock.lang.control import Variable, lane_count, whole
from regblock.lang.ir import Lanes, Span
from regblock.lang.memory import Pointer
from regblock.lang.operations import multiply_add, splat
from regblock.lang.values import Index, Literal, Value
from regblock.trees import Static


@dataclass(frozen=True)
class TileInstruction(Static):
    """A multiply-accumulate of a (`rows` x 1) by a (1 x lanes) operand into an accumulator that only it can read.

    This class is the plain one, a scalar times a vector; a target overrides what its matrix unit does differently.
    The loaders are generators, so that each operand is loaded just before its first use.
    """

    dtype: DType
    lanes: Lanes

    rows: ClassVar[int] = 1
    left_rows: ClassVar[int] = 1  # rows that one load of the left operand covers; above 1, that operand is packed

    def accumulator(self) -> Variable[Value]:
        """A new accumulator that holds zeros."""
        return Variable(splat(Literal(0, self.dtype), Span(self.lanes)))

    def load_left(self, rows: list[Pointer]) -> Iterator[Value]:
        """One operand for each `self.rows` rows. `rows` points at each row's element; packed ones are adjacent."""
        return (row[0] for row in rows)

    def load_right(self, row: Pointer, vectors: int) -> Iterator[Value]:
        return (row[whole(self.lanes) + vector * lane_count(self.lanes)] for vector in range(vectors))

    def accumulate(self, accumulator: Variable[Value], left: Value, right: Value) -> None:
        accumulator.set(multiply_add(left, right, accumulator.get()))

    def extract(self, accumulator: Variable[Value]) -> list[Value]:
        """The sums, as one vector for each row."""
        return [accumulator.get()]


@dataclass(frozen=True)
class Tile(Static):
    """The accumulators held across K: `rows` by `panels` panels, each `vectors` vectors wide.

    `unroll` steps of K make one iteration. With `prefetch`, each iteration also fetches a part of the next panel.
    """

    instruction: TileInstruction
    rows: int
    vectors: int
    panels: int = 1
    unroll: int = 1
    prefetch: bool = False

    @property
    def packs_left(self) -> bool:
        return self.instruction.left_rows > 1

    @property
    def panel_width(self) -> Index:
        return self.vectors * lane_count(self.instruction.lanes)

    @property
    def columns(self) -> Index:
        return self.panels * self.panel_width
