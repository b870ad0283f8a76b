"""What every instruction set shares: how a record's numbers become lanes and tiles."""

import importlib
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from regblock.dtypes import DType, Product
from regblock.lang import Lanes, Tile, TileInstruction
from regblock.lang.machine import Caches, Machine
from regblock.targets.records import Record, named_record
from regblock.targets.registry import Extension, parse_target


class Target(Machine):
    """An instruction set, tuned by a record. `extensions` holds the names of the optional ones that it may use."""

    base_flags: ClassVar[tuple[str, ...]] = ()

    def __init__(self, record: Record, caches: Caches | None = None, extensions: Sequence[Extension] = ()) -> None:
        self.record, self.caches = record, caches or Caches(*record.caches)
        self.extensions = frozenset(extension.name for extension in extensions)
        self._features = [feature for extension in extensions for feature in extension.features]

    @property
    def flags(self) -> tuple[str, ...]:
        """clang's. Extensions are given as LLVM's features, the one spelling that all architectures share."""
        added = (("-Xclang", "-target-feature", "-Xclang", f"+{feature}") for feature in self._features)
        return sum(added, self.base_flags)

    @abstractmethod
    def vector(self, dtype: DType, group: int) -> Lanes:
        """The lanes with which a vector of `dtype` fills `group` registers."""

    def row_instruction(self, dtype: DType) -> TileInstruction:
        """A scalar times a vector, which needs no packed left operand."""
        return TileInstruction(dtype, self.vector(dtype, self.record.tile_group))

    def instruction(self, dtype: DType) -> TileInstruction:
        """The best multiply-accumulate for whole tiles. It has the lanes of `row_instruction`."""
        return self.row_instruction(dtype)

    def lanes(self, widest: DType) -> Lanes:
        # Never more lanes than for 32 bits, so that int64 indices need at most twice the registers of the data.
        return self.vector(widest if widest.bits > 32 else DType.float32, self.record.stream_group)

    def transposing_lanes(self) -> Lanes | None:
        return None

    def tile(self, dtype: DType) -> Tile:
        record = self.record
        return Tile(
            self.instruction(dtype), record.rows, record.vectors, 1, record.unroll, record.prefetch, record.early
        )

    def row_tile(self, dtype: DType) -> Tile:
        record = self.record
        return Tile(self.row_instruction(dtype), 1, record.vectors, record.row_panels, record.unroll)

    def narrow_tiles(self) -> dict[Product, tuple[Tile, Tile]]:
        from regblock.targets.narrow.choice import tiles_of  # which builds on this class

        return {tiles[0].instruction.product: tiles for tiles in tiles_of(self)}


def make_target(name: str, caches: Caches | None = None, cpu: str | Record | None = None) -> Target:
    """`name` may add extensions, as in `rvv+zvfh`. `cpu` is a record or the name of one."""
    choice = parse_target(name)
    module, _, class_name = choice.listing.implementation.partition(".")
    implementation: type[Target] = getattr(importlib.import_module(f"{__package__}.{module}"), class_name)
    return implementation(cpu if isinstance(cpu, Record) else named_record(name, cpu), caches, choice.extensions)
