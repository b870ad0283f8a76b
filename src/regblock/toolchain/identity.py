"""Tells one state of regblock's own files from another, for the cache's keys."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path

from regblock.toolchain import cache


def _sources(folder: str) -> Iterator[tuple[str, int, int]]:
    """Each source file's name, size and time. Every process lists them, and pathlib is several times as slow."""
    for entry in os.scandir(folder):
        if entry.name.endswith((".py", ".c", ".h")):
            yield entry.name, entry.stat().st_size, entry.stat().st_mtime_ns
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _sources(entry.path)


@functools.cache
def compiler_identity() -> str:
    """Changes with any file of this package, so that no cached result outlives the code that made it."""
    return cache.key(sorted(_sources(str(Path(__file__).parents[1]))))
