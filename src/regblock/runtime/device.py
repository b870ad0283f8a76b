"""Where code runs: a target, and this process or an emulator."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from regblock.dtypes import Array
from regblock.errors import TargetError
from regblock.runtime.cores import cache_sizes
from regblock.runtime.cpu import detect
from regblock.runtime.native import NativeProgram
from regblock.runtime.program import EntryPoint, Program
from regblock.targets.registry import LISTINGS, Choice, Listing, parse_target
from regblock.toolchain import emulator
from regblock.toolchain.architectures import ARCHITECTURES, Architecture, host


@dataclass(frozen=True)
class Device:
    """With a `launcher`, even an empty one, programs run in a process of their own. `caches` are in bytes, if known.

    `target` may add extensions, as in `rvv+zvfh`. `cpu` names its record, and `flags` follow its own for clang.
    """

    target: str
    architecture: Architecture
    caches: tuple[int, int] | None = None
    launcher: tuple[str, ...] | None = None
    guard_pages: bool = False
    cpu: str | None = None
    flags: tuple[str, ...] = ()

    @property
    def code_identity(self) -> tuple[object, ...]:
        """Everything here that generated code depends on."""
        return self.target, self.architecture.name, self.caches, self.cpu, self.flags

    def load(self, entry: EntryPoint, weights: Sequence[Array], threads: int) -> Program:
        if self.launcher is None:
            return NativeProgram(entry, weights, threads)
        from regblock.runtime.served import ServedProgram

        return ServedProgram(entry, weights, threads, self.architecture, self.launcher, self.guard_pages)


def _missing(target: Listing | Choice) -> list[str]:
    return detect().lacks(target.needs)


def choose_device(name: str | None = None) -> Device:
    """For a target's name. Without one, REGBLOCK_TARGET decides, and then "native": the best that can run here."""
    name = os.environ.get("REGBLOCK_TARGET") or "native" if name in (None, "native") else name
    if name == "native":
        name = [each.name for each in LISTINGS if each.architecture in (None, host().name) and not _missing(each)][-1]
    choice = parse_target(str(name))
    target = choice.listing
    if target.architecture not in (None, host().name):
        architecture = ARCHITECTURES[str(target.architecture)]
        return Device(str(choice), architecture, launcher=tuple(emulator.command(architecture)))
    if missing := _missing(choice):
        raise TargetError(f"target {name} needs {', '.join(missing)}, which this process can't use")
    return Device(str(choice), host(), cache_sizes())
