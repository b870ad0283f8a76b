"""Weights in one file that is memory-mapped, so that processes share a single copy."""

import mmap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from regblock.dtypes import Array

_ALIGNMENT = 64


def write_weights(path: Path, weights: Iterable[Array]) -> list[list[Any]]:
    """Returns the file's index: each weight's offset, type with its byte order, and number of elements.

    bfloat16, which NumPy spells as raw bytes, is recorded as uint16.
    """
    index = []
    with path.open("wb") as file:
        for weight in weights:
            index.append([file.tell(), weight.dtype.str.replace("V", "u"), weight.size])
            file.write(np.ascontiguousarray(weight).reshape(-1).view(np.uint8).data)
            file.write(bytes(-file.tell() % _ALIGNMENT))
        file.write(bytes(_ALIGNMENT))  # an empty file can't be mapped
    return index


def map_weights(path: Path, index: Sequence[Sequence[Any]]) -> list[Array]:
    """Raises ValueError if the file is shorter than its index says."""
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return [np.frombuffer(memory, dtype, count, offset) for offset, dtype, count in index]
