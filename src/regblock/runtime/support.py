"""Builds the C support files, on first use."""

from pathlib import Path

from regblock.toolchain import clang, linker
from regblock.toolchain.architectures import Architecture, host

_COMMON = ("memory.c", "pool.c", "program.c")
_DETECTION = ("cpu.c", "system.c")


def _objects(architecture: Architecture, *names: str) -> list[Path]:
    return clang.objects([(clang.SUPPORT / name).read_text() for name in names], architecture)


def python_library() -> Path:
    return linker.link(_objects(host(), "python.c", *_COMMON, *_DETECTION), host(), python=True)


def server(architecture: Architecture) -> Path:
    return linker.link(_objects(architecture, "serve.c", "start.c", *_COMMON), architecture, executable=True)


def prober(architecture: Architecture) -> Path:
    return linker.link(_objects(architecture, "probe.c", "start.c", *_DETECTION), architecture, executable=True)
