"""Tensors that have no inputs, and how operations on them are folded at compile time."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from regblock.dtypes import Array, DType
from regblock.graph.core import Operation, Tensor, make
from regblock.shapes.extents import static, symbol
from regblock.shapes.polynomial import UNBOUNDED, Atom, Extent, Shape

SHAPE_LIKE_SIZE = 64  # tensors up to this size may hold symbolic extents, and equal ones are shared
FOLDED_SIZE = 2**20  # folding never makes a constant larger than this and than its own inputs


@dataclass(frozen=True)
class Input(Operation):
    """A `strided` input may come with any strides; others are row-major."""

    name: str
    shape: Shape
    dtype: DType
    strided: bool = False

    def result(self, *inputs: Tensor) -> tuple[Shape, DType]:
        return self.shape, self.dtype


def given_extent(name: str, axis: int) -> Atom:
    """The symbol for what a request really holds, which guards compare with the input's shape."""
    return symbol(f"{name}.shape[{axis}]")


def given_stride(name: str, axis: int) -> Atom:
    return symbol(f"{name}.strides[{axis}]", UNBOUNDED)


@dataclass(frozen=True, eq=False)
class Constant(Operation):
    array: Array

    @cached_property
    def _identity(self) -> object:
        array = self.array
        place = array.tobytes() if array.size <= SHAPE_LIKE_SIZE else (array.ctypes.data, array.strides)
        return array.dtype, array.shape, place

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._identity == other._identity

    def result(self, *inputs: Tensor) -> tuple[Shape, DType]:
        return self.array.shape, DType[self.array.dtype.name]


@dataclass(frozen=True)
class Symbolic(Operation):
    """A small integer or bool tensor of extents, in row-major order: what shape arithmetic folds into."""

    values: tuple[Extent, ...]
    shape: tuple[int, ...]
    dtype: DType

    def result(self, *inputs: Tensor) -> tuple[Shape, DType]:
        return self.shape, self.dtype

    def simplified(self, *inputs: Tensor) -> Tensor | None:
        if static(self.values) is None:
            return None
        wrapped = np.array([value % 2**64 for value in static(self.values) or ()], np.uint64)
        return constant(wrapped.astype(self.dtype.numpy).reshape(self.shape))


@dataclass(frozen=True)
class Iota(Operation):
    """The int64 numbers below `extent`. It is never folded, so kernels can see that the indices are regular."""

    extent: Extent

    def result(self, *inputs: Tensor) -> tuple[Shape, DType]:
        return (self.extent,), DType.int64


def constant(value: Any, dtype: DType | None = None) -> Tensor:
    with np.errstate(over="ignore"):
        return make(Constant(np.asarray(value, dtype and dtype.numpy)))


def from_array(array: Array, dtype: DType) -> Tensor:
    """The inverse of `known`."""
    if array.dtype != object:
        return constant(array.astype(dtype.numpy, copy=False))
    values = tuple(int(value) if isinstance(value, bool | np.generic) else value for value in array.flat)
    return make(Symbolic(values, array.shape, dtype))


def known(tensor: Tensor) -> Array | None:
    """The elements, if they are known at compile time: numbers, or an array of objects that are extents."""
    operation = tensor.operation
    if isinstance(operation, Constant):
        return operation.array
    if isinstance(operation, Symbolic):
        array = np.empty(len(operation.values), object)
        array[:] = operation.values
        return array.reshape(operation.shape)
    if isinstance(operation, Iota) and isinstance(operation.extent, int) and operation.extent <= SHAPE_LIKE_SIZE:
        return np.arange(operation.extent)
    return None
