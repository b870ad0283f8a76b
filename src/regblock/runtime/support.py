"""Builds the C support files, on first use."""

from pathlib import Path

from regblock.toolchain import clang, linker
from regblock.toolchain.architectures import Architecture, host

_COMMON = ("memory.c", "pool.c", "program.c", "cpu.c")


def _objects(architecture: Architecture, *names: str) -> list[Path]:
    return clang.objects([(clang.SUPPORT / name).read_text() for name in (*names, *_COMMON)], architecture)


def python_library() -> Path:
    return linker.link(_objects(host(), "python.c"), host(), python=True)


def server(architecture: Architecture) -> Path:
    return linker.link(_objects(architecture, "serve.c", "start.c"), architecture, executable=True)
