"""Writes a user's file whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def inherit_permissions(older: Path, newer: Path) -> None:
    """Before `newer` replaces `older`, if that exists, so that nobody new can read it."""
    if older.exists():
        with suppress(PermissionError):  # only a group's members can give it a file
            os.chown(newer, -1, older.stat().st_gid)
        shutil.copymode(older, newer)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a temporary path, whose file takes the place of `path` once the block has ended normally.

    A symbolic link stays, and the file that it names is replaced.
    """
    path = Path(os.path.realpath(path))
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as folder:
        yield (temporary := Path(folder, path.name))
        inherit_permissions(path, temporary)
        temporary.replace(path)
