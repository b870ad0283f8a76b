"""The on-disk cache. Entries are keyed by content and appear whole or not at all, so deleting any of them is safe."""

import hashlib
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

# A file changed this recently could change again without its timestamps showing it.
_SETTLED_SECONDS = 2


def folder() -> Path:
    import platformdirs  # a built folder is loaded with only NumPy

    return Path(os.environ.get("REGBLOCK_CACHE") or platformdirs.user_cache_dir("regblock")).absolute()


def key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def path(kind: str, name: str) -> Path:
    return folder() / kind / name


@contextmanager
def writing(destination: Path) -> Iterator[Path]:
    """Gives a temporary path, whose file takes the place of `destination` if the block ends normally."""
    folder().mkdir(0o700, parents=True, exist_ok=True)
    destination.parent.mkdir(0o700, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=destination.parent) as private:
        yield Path(private, destination.name)
        Path(private, destination.name).replace(destination)


def entry(kind: str, name: str, make: Callable[[Path], object]) -> Path:
    """The entry's path. If it is missing, `make` is first asked to write it."""
    destination = path(kind, name)
    if not destination.exists():
        with writing(destination) as temporary:
            make(temporary)
    return destination


def read_record(kind: str, name: str) -> Any:
    """None if the record is missing or damaged."""
    try:
        return json.loads(path(kind, f"{name}.json").read_bytes())
    except (FileNotFoundError, ValueError):
        return None


def write_record(kind: str, name: str, record: Any) -> None:
    with writing(path(kind, f"{name}.json")) as temporary:
        temporary.write_text(json.dumps(record))


def file_digest(file: Path) -> str:
    """The hash of a file's content. It is read once, and the hash found again by the file's identity and times."""
    status = file.stat()
    name = key(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    digest: str | None = read_record("digests", name)
    if digest is None:
        is_settled = time.time() - status.st_ctime > _SETTLED_SECONDS
        with file.open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").hexdigest()
        if is_settled:
            write_record("digests", name, digest)
    return digest
