"""All that a kernel may know about the machine. Targets provide it; kernels never ask for a target's name."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

from regblock.dtypes import DType, Product
from regblock.lang.ir import Lanes

if TYPE_CHECKING:
    from regblock.lang.tiles import Tile


@dataclass(frozen=True)
class Caches:
    """Bytes of data cache that one core can count on."""

    level1: int
    level2: int


class Machine(ABC):
    caches: Caches

    @abstractmethod
    def lanes(self, widest: DType) -> Lanes:
        """Lanes for a streaming loop whose data is no wider than `widest`. Vectors of any type can use them."""

    def short_lanes(self, widest: DType) -> Lanes:
        """As `lanes`, but so few that a loop can keep fourteen vectors in registers."""
        return self.row_tile(DType.float64 if widest.bits > 32 else DType.float32).instruction.lanes

    @abstractmethod
    def transposing_lanes(self) -> Lanes | None:
        """Four lanes that `shuffle` works on, or None where strided loads transpose as well."""

    @abstractmethod
    def tile(self, dtype: DType) -> "Tile":
        """The register tile for matrix products."""

    @abstractmethod
    def row_tile(self, dtype: DType) -> "Tile":
        """The tile for products of one row. It reads the same panels as `tile`, several at a time."""

    def narrow_tiles(self) -> "dict[Product, tuple[Tile, Tile]]":
        """The tile and the one-row tile of each product of narrow types, best first."""
        return {}
