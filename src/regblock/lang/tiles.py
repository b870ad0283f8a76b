"""Tile instructions, and the register tiles made of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from regblock.dtypes import DType, Product
from regblock.lang.control import Variable, lane_count, whole
from regblock.lang.ir import Lanes, Span
from regblock.lang.memory import Pointer
from regblock.lang.operations import multiply_add, reinterpret, splat
from regblock.lang.values import Index, Literal, Value
from regblock.trees import Static


@dataclass(frozen=True)
class TileInstruction(Static):
    """A multiply-accumulate of (`rows` x 1) by (1 x lanes) items into sums of `dtype` that only it can read.

    An item is an element, or a group of neighbours along K in one word. Kernels count K in items, so every product
    has the same panels and loops.

    This class is the plain one, a scalar times a vector; a target overrides what its matrix unit does differently.
    The loaders are generators, so that each operand is loaded just before its first use.
    """

    dtype: DType
    lanes: Lanes

    rows: ClassVar[int] = 1
    left_rows: ClassVar[int] = 1  # rows that one load of the left operand covers; above 1, that operand is packed
    temporaries: ClassVar[int] = 0  # vectors, and instructions, that `accumulate` needs on the way to a sum

    @property
    def product(self) -> Product:
        return Product(self.dtype, self.dtype, self.dtype)

    @property
    def holds_right(self) -> bool:
        """Whether a step's right vectors stay in registers for all its rows."""
        return True

    @property
    def left_item(self) -> DType:
        return self.product.item(self.product.left)

    @property
    def right_item(self) -> DType:
        """What whole tiles read. Panels that are stored in another type go through `widen` first."""
        return self.product.item(self.product.right)

    def widen(self, stored: Pointer, row: Pointer, vectors: int) -> None:
        """One row of a panel."""
        for vector, values in enumerate(self.load_right(stored, vectors)):
            row[whole(self.lanes) + vector * lane_count(self.lanes)] = values

    @staticmethod
    def is_interleaved(stored: DType, vectors: int) -> bool:
        """Whether each two vectors of a panel's row are one vector of words, with the second in the upper halves.

        A shift and a mask then widen both, and no element has to change lanes.
        """
        return stored is DType.bfloat16 and vectors % 2 == 0

    def surplus(self, row: Pointer, depth: Index) -> Value:
        """What a crossed product adds to every sum of a left row."""
        raise NotImplementedError

    def accumulator(self) -> Variable[Value]:
        """A new accumulator that holds zeros."""
        return Variable(splat(Literal(0, self.dtype), Span(self.lanes)))

    def load_left(self, rows: list[Pointer]) -> Iterator[Value]:
        """One operand for each `self.rows` rows. `rows` points at each row's element; packed ones are adjacent."""
        return (row[0] for row in rows)

    def load_right(self, row: Pointer, vectors: int) -> Iterator[Value]:
        if not self.is_interleaved(row.dtype, vectors):
            yield from (row[whole(self.lanes) + vector * lane_count(self.lanes)] for vector in range(vectors))
            return
        for pair in range(vectors // 2):
            words = row.cast(DType.uint32)[whole(self.lanes) + pair * lane_count(self.lanes)]
            yield from (reinterpret(half, DType.float32) for half in (words << 16, words & 0xFFFF0000))

    def accumulate(self, accumulator: Variable[Value], left: Value, right: Value) -> None:
        accumulator.set(multiply_add(left, right, accumulator.get()))

    def extract(self, accumulator: Variable[Value]) -> list[Value]:
        """The sums, as one vector for each row."""
        return [accumulator.get()]


@dataclass(frozen=True)
class Tile(Static):
    """The accumulators held across K: `rows` by `panels` panels, each `vectors` vectors wide.

    `unroll` steps of K make one iteration. With `prefetch`, each iteration also fetches a part of the next panel.
    The operands in `early`, "left" and "right", are loaded a step before their use, into registers of their own.
    """

    instruction: TileInstruction
    rows: int
    vectors: int
    panels: int = 1
    unroll: int = 1
    prefetch: bool = False
    early: tuple[str, ...] = ()

    @property
    def size(self) -> str:
        """For reports: rows by columns, which are in units of VL where the hardware decides the vector length."""
        vectors, lanes = self.panels * self.vectors, self.instruction.lanes.static_count
        return f"{self.rows}x{vectors * lanes if lanes else f'{vectors}VL'}"

    @property
    def uses_matrix_unit(self) -> bool:
        return self.instruction.rows > 1

    @property
    def packs_left(self) -> bool:
        return self.instruction.left_rows > 1

    @property
    def panel_width(self) -> Index:
        return self.vectors * lane_count(self.instruction.lanes)

    @property
    def columns(self) -> Index:
        return self.panels * self.panel_width
