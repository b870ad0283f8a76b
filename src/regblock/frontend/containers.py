"""Sequences and optionals. They exist only at compile time: an optional that has a value is just that value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from regblock.errors import ModelError, UnsupportedError
from regblock.graph import build
from regblock.graph.core import Tensor
from regblock.graph.nesting import choose
from regblock.shapes import extents
from regblock.shapes.polynomial import Extent

LONGEST_LIST = 4096


@dataclass(frozen=True)
class Absent:
    """An optional without a value."""


@dataclass(frozen=True)
class Tensors:
    """A sequence. `at` takes a position that is in range. `whole`, if there is one, is the elements stacked."""

    length: Extent
    at: Callable[[Extent], Tensor]
    whole: Tensor | None = None

    @staticmethod
    def of(items: Sequence[Tensor]) -> Tensors:
        return Tensors(len(items), lambda position: _pick(items, position))

    @staticmethod
    def unstacking(whole: Tensor) -> Tensors:
        def at(position: Extent) -> Tensor:
            return build.reshape(build.slice_axis(whole, 0, position, 1), whole.shape[1:])

        return Tensors(whole.shape[0], at, whole)

    def items(self) -> list[Tensor]:
        if not isinstance(self.length, int) or self.length > LONGEST_LIST:
            raise UnsupportedError(f"the sequence's length must be known at compile time, and at most {LONGEST_LIST}")
        return list(map(self.at, range(self.length)))

    def stacked(self) -> Tensor:
        return self.whole or stack(self.items())


@dataclass(frozen=True)
class Growing:
    """A carried sequence as the body of a loop sees it, which may only append. `added` becomes a scan output."""

    identity: object
    added: tuple[Tensor, ...] = ()


Container: TypeAlias = Absent | Tensors | Growing
Value: TypeAlias = Tensor | Container


def only_tensors(values: Sequence[Value]) -> list[Tensor]:
    tensors = [each for each in values if isinstance(each, Tensor)]
    if len(tensors) < len(values):
        raise UnsupportedError("an output is a sequence or an empty optional, and must be a tensor")
    return tensors


def readable(value: Value) -> Tensors:
    if isinstance(value, Growing):
        raise UnsupportedError("a loop of unknown length may only append to a sequence that it carries")
    if not isinstance(value, Tensors):
        raise ModelError("the input must be a sequence")
    return value


def stack(items: Sequence[Tensor]) -> Tensor:
    if not items:
        raise ModelError("the sequence is empty")
    return build.concat([build.unsqueeze(each, 0) for each in items], 0)


def _pick(items: Sequence[Tensor], position: Extent) -> Tensor:
    if isinstance(position, int) or len(items) == 1:
        return items[position if isinstance(position, int) else 0]
    if len({each.rank for each in items}) > 1:
        raise UnsupportedError("a position that is not known until run time picks among tensors of different ranks")
    if len({each.shape for each in items}) == 1:
        return Tensors.unstacking(stack(items)).at(position)
    half = len(items) // 2
    return choose(
        extents.less(position, half),
        lambda: _pick(items[:half], position),
        lambda: _pick(items[half:], position - half),
    )
