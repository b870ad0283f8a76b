"""Runs clang and lld from the `ziglang` wheel, for any architecture."""

import errno
import functools
import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path

from regblock.errors import ToolchainError
from regblock.toolchain import cache
from regblock.toolchain.architectures import Architecture

SUPPORT = Path(__file__).parents[1] / "runtime" / "c"
_FLAGS = (
    "-std=gnu11",
    "-O2",
    "-fPIC",
    "-nostdinc",
    "-fvisibility=hidden",
    "-fno-stack-protector",
    "-fno-asynchronous-unwind-tables",
    "-fno-math-errno",
    "-w",
    # The kernel language's contract: integers wrap, any pointer may be cast, and conversions are always defined.
    "-fwrapv",
    "-fno-strict-aliasing",
    "-fno-strict-float-cast-overflow",
    "-ffp-contract=on",
    "-fsigned-char",  # comparing byte vectors gives a vector of char, which must widen to all ones
    # Kernels choose their own vectors and unrolling.
    "-fno-vectorize",
    "-fno-slp-vectorize",
    "-fno-unroll-loops",
    # With its scheduler on, clang hoists the loads of an unrolled K loop until the tile spills.
    "-mllvm",
    "-enable-misched=0",
)


@functools.cache
def _zig_folder() -> Path:
    specification = importlib.util.find_spec("ziglang")
    if specification is None or specification.origin is None:
        raise ToolchainError("compiling needs the ziglang package, which is not installed")
    return Path(specification.origin).parent


@functools.cache
def identity() -> str:
    """Changes whenever the same source could compile differently."""
    status = (_zig_folder() / "zig").stat()
    return cache.key(status.st_size, _FLAGS, *(header.read_text() for header in sorted(SUPPORT.rglob("*.h"))))


def run(tool: str, *arguments: str | Path, source: str = "") -> str:
    import subprocess

    words = [_zig_folder() / "zig", tool, *arguments]
    done = subprocess.run(words, input=source, encoding="utf-8", errors="replace", capture_output=True)
    for code in (errno.ENOSPC, errno.EDQUOT) if done.returncode else ():
        if os.strerror(code).lower() in done.stderr.lower():
            raise OSError(code, os.strerror(code))
    if done.returncode:
        raise ToolchainError(f"{tool} failed with status {done.returncode}:\n{done.stderr[:4000]}")
    return done.stdout


def command(architecture: Architecture, flags: Sequence[str]) -> list[str]:
    """clang's arguments, up to the file. `flags` override the architecture's baseline."""
    library = _zig_folder() / "lib"
    system = (
        f"{architecture.headers}-linux-gnu",
        "generic-glibc",
        f"{architecture.headers}-linux-any",
        "any-linux-any",
    )
    folders = [library / "include", *(library / "libc" / "include" / name for name in system)]
    includes = [f"-I{SUPPORT}", *(f"-isystem{folder}" for folder in folders), "-D__GLIBC_MINOR__=28"]
    return [f"--target={architecture.triple}", *architecture.baseline, *_FLAGS, *includes, *flags]


def assembly(source: str, architecture: Architecture, flags: Sequence[str] = ()) -> str:
    return run("clang", *command(architecture, flags), "-S", "-xc", "-", "-o-", source=source)


def objects(sources: Sequence[str], architecture: Architecture, flags: Sequence[str] = ()) -> list[Path]:
    """Compile C, side by side, into the cache. The longest start first, so that all cores end together."""
    names = {source: f"{cache.key(identity(), architecture, flags, source)}.o" for source in sources}
    found = {source: file for source, name in names.items() if (file := cache.find("objects", name))}

    def compiled(source: str) -> Path:
        def make(output: Path) -> None:
            run("clang", *command(architecture, flags), "-c", "-xc", "-", "-o", output, source=source)

        return cache.entry("objects", names[source], make)

    if missing := sorted(names.keys() - found.keys(), key=len, reverse=True):
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            found.update(zip(missing, pool.map(compiled, missing), strict=True))
    return [found[source] for source in sources]
