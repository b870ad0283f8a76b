"""Keeps the cache within its size. Only sealed entries and working folders are touched, never a user's own files."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from regblock.errors import InputError

SEAL, WORKING = ".regblock-seal", ".regblock-working-"
DEFAULT_LIMIT_MEGABYTES = 10_000
_IN_USE_SECONDS = 120  # another process may be about to link or load an entry that it found this recently
_ABANDONED_SECONDS = 3600
_BYTES_BETWEEN_TRIMS = 2**22  # on average
_BLOCK = 4096


class Entry(NamedTuple):
    file: Path
    size: int  # on disk, with its seal
    last_used: float

    def remove(self) -> None:
        self.file.unlink(missing_ok=True)
        self.file.with_name(self.file.name + SEAL).unlink(missing_ok=True)


def limit() -> int:
    """In bytes."""
    text = os.environ.get("REGBLOCK_CACHE_MEGABYTES", "").strip() or str(DEFAULT_LIMIT_MEGABYTES)
    if not text.isdecimal():
        raise InputError(f"REGBLOCK_CACHE_MEGABYTES must be a whole number, not {text!r}")
    return int(text) * 10**6


def entries(root: Path) -> list[Entry]:
    found = []
    for seal in root.glob(f"*/*{SEAL}"):
        file = seal.with_name(seal.name.removesuffix(SEAL))
        with suppress(FileNotFoundError):
            found.append(Entry(file, (file.stat().st_size if file.exists() else 0) + _BLOCK, seal.stat().st_mtime))
    return found


def trim(root: Path, most_bytes: int, spare_seconds: float = _IN_USE_SECONDS) -> None:
    """Remove what was used longest ago, and what killed writers left behind."""
    import shutil

    now, listed = time.time(), entries(root)
    total = sum(entry.size for entry in listed)
    for entry in sorted(listed, key=lambda entry: entry.last_used):
        if total > most_bytes and now - entry.last_used >= spare_seconds:
            entry.remove()
            total -= entry.size
    for working in root.glob(f"*/{WORKING}*"):
        with suppress(FileNotFoundError):
            if now - working.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(working)


def trim_if_due(root: Path, bytes_written: int) -> None:
    """Listing the cache costs more than writing a small entry, so it is done with a chance that grows with the size."""
    if int.from_bytes(os.urandom(8)) % _BYTES_BETWEEN_TRIMS < bytes_written + _BLOCK:
        trim(root, limit())
