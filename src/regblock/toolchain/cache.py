"""The on-disk cache. Entries are keyed by content, so deleting any of them is safe.

An entry is the file `KIND/NAME`, which appears whole or not at all, and beside it a seal: its size, time and hash.
One that no longer matches its seal counts as missing. The seal's own time is that of the entry's last use.
"""

import errno
import functools
import hashlib
import json
import os
import stat
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from regblock.errors import ToolchainError
from regblock.homes import user_folder
from regblock.toolchain import upkeep
from regblock.toolchain.upkeep import SEAL, WORKING

if TYPE_CHECKING:
    from tempfile import TemporaryDirectory

# A file changed this recently could change again without its timestamps showing it.
_SETTLED_SECONDS = 2
_ALWAYS_HASHED = 2**20  # bytes; larger entries are hashed only if their time has changed
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NOT_WRITABLE = (errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.EEXIST, errno.ENOENT, *_NO_ROOM)
_SPARE: "list[TemporaryDirectory[str]]" = []


def folder() -> Path:
    return Path(os.environ.get("REGBLOCK_CACHE") or user_folder("cache")).expanduser().absolute()


def key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _hash(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _check_private(place: Path) -> None:
    """Code is loaded from here, so nobody else may be able to put any there."""
    own, parent = place.stat(), place.parent.stat()
    is_open = own.st_mode & 0o022 or (parent.st_mode & stat.S_IWOTH and not parent.st_mode & stat.S_ISVTX)
    if is_open or not {own.st_uid, parent.st_uid} <= {os.geteuid(), 0}:
        raise PermissionError(errno.EPERM, "other users can write to it")


def find(kind: str, name: str) -> Path | None:
    """The entry, unless it is missing or damaged."""
    for root in (folder(), *(Path(spare.name) for spare in _SPARE)):
        file, seal = root / kind / name, root / kind / f"{name}{SEAL}"
        with suppress(OSError, ValueError):
            _check_private(file.parent)
            size, written, digest = seal.read_text().split()
            status = file.stat()
            is_untouched = status.st_size > _ALWAYS_HASHED and status.st_mtime_ns == int(written)
            if status.st_size == int(size) and (is_untouched or _hash(file) == digest):
                with suppress(OSError):
                    os.utime(seal)
                return file
    return None


def _temporary_folder(prefix: str, place: Path | None = None) -> "TemporaryDirectory[str]":
    import tempfile

    return tempfile.TemporaryDirectory(prefix=prefix, dir=place)


def _write(root: Path, kind: str, name: str, make: Callable[[Path], object]) -> Path:
    place = root / kind
    root.mkdir(0o700, parents=True, exist_ok=True)
    place.mkdir(0o700, exist_ok=True)
    _check_private(place)
    with _temporary_folder(WORKING, place) as private:
        file, seal = Path(private, name), Path(private, f"{name}{SEAL}")
        make(file)
        status = file.stat()
        if status.st_size > _ALWAYS_HASHED:  # a power cut must not leave the right size and time on the wrong content
            with file.open("rb") as written:
                os.fsync(written.fileno())
        seal.write_text(f"{status.st_size} {status.st_mtime_ns} {_hash(file)}\n")
        seal.replace(place / seal.name)  # first, so that no entry is ever left that upkeep can't see
        file.replace(place / name)
    upkeep.trim_if_due(root, status.st_size)
    return place / name


def write(kind: str, name: str, make: Callable[[Path], object]) -> Path:
    """`make` writes the file. If the cache is read-only or full, it goes to a folder of this process's own."""
    try:
        return _write(folder(), kind, name, make)
    except OSError as error:
        if error.errno not in _NOT_WRITABLE:
            raise
        problem = f"can't write to the cache in {folder()} ({error.strerror})"
    try:
        if not _SPARE:
            _SPARE.append(_temporary_folder("regblock-"))
        written = _write(Path(_SPARE[0].name), kind, name, make)
    except OSError as error:
        raise ToolchainError(f"{problem}, nor to a temporary folder ({error.strerror}); set REGBLOCK_CACHE") from error
    _warn_once(f"{problem}, so compiled code is not kept; set REGBLOCK_CACHE to another folder")
    return written


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)


def entry(kind: str, name: str, make: Callable[[Path], object]) -> Path:
    return find(kind, name) or write(kind, name, make)


def read_record(kind: str, name: str) -> Any:
    """None if the record is missing or damaged."""
    with suppress(FileNotFoundError, ValueError):
        if file := find(kind, f"{name}.json"):
            return json.loads(file.read_bytes())
    return None


def write_record(kind: str, name: str, record: Any) -> None:
    write(kind, f"{name}.json", lambda file: file.write_text(json.dumps(record)))


def file_digest(file: Path) -> str:
    """The hash of a file's content. It is read once, and the hash found again by the file's identity and times."""
    status = file.stat()
    name = key(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    digest: str | None = read_record("digests", name)
    if digest is None:
        is_settled = time.time() - status.st_ctime > _SETTLED_SECONDS
        digest = _hash(file)
        if is_settled:
            write_record("digests", name, digest)
    return digest
