"""IBM Z: the multiply-and-add of even halfwords, and that of odd ones."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from regblock.dtypes import DType
from regblock.lang import Pointer, Value
from regblock.lang.operations import intrinsic
from regblock.targets.narrow.portable import WIDENED, Dot, Tiles, tiles_with, vector_of, word_lanes
from regblock.targets.target import Target

_BOTH = f"{vector_of('short', 16, '{1}')}, {vector_of('short', 16, '{2}')}"
_EVEN_AND_ODD = f"(i32x4)__builtin_s390_vmaeh({_BOTH}, __builtin_s390_vmaoh({_BOTH}, {vector_of('int', 16, '{0}')}))"
_UNPACK = (
    f"(u32x4)__builtin_convertvector({vector_of('signed char', 8, '{0}')}, short __attribute__((vector_size(16))))"
)


@dataclass(frozen=True)
class EvenAndOdd(Dot):
    def load_right(self, row: Pointer, vectors: int) -> Iterator[Value]:
        return (intrinsic(_UNPACK, DType.uint32, pairs, span=pairs.span) for pairs in super().load_right(row, vectors))


def tiles(target: Target) -> Iterator[Tiles]:
    big_endian_pairs = replace(WIDENED, places=(1, 0))
    yield tiles_with(target, EvenAndOdd(DType.int32, word_lanes(target), big_endian_pairs, _EVEN_AND_ODD))
