"""Element types, shared by the graph, the kernel language and the run time."""

from enum import Enum
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


class DType(Enum):
    """A member's name is NumPy's name for it, and its value is (kind, bits)."""

    bool = ("b", 8)
    int8 = ("i", 8)
    int16 = ("i", 16)
    int32 = ("i", 32)
    int64 = ("i", 64)
    uint8 = ("u", 8)
    uint16 = ("u", 16)
    uint32 = ("u", 32)
    uint64 = ("u", 64)
    float16 = ("f", 16)
    float32 = ("f", 32)
    float64 = ("f", 64)

    def __init__(self, kind: str, bits: int) -> None:
        self.kind, self.bits, self.size = kind, bits, bits // 8
        self.is_float, self.is_integer = kind == "f", kind in "iu"

    @staticmethod
    def of(kind: str, bits: int) -> "DType":
        return next(dtype for dtype in DType if dtype.value == (kind, bits))

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__

    @property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(self.name)

    @property
    def arithmetic(self) -> "DType":
        """The type that values are computed in: 16-bit floats are only a way to store them."""
        return DType.float32 if self.is_float and self.bits < 32 else self

    @property
    def limits(self) -> tuple[float, float]:
        """The values that nothing lies below or above."""
        if self.is_integer:
            return np.iinfo(self.numpy).min, np.iinfo(self.numpy).max
        return (-np.inf, np.inf) if self.is_float else (False, True)
