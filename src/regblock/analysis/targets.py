"""Targets as the analyses name them, which needs no CPU or emulator that can run them."""

from regblock.compiler.graphs import target_of
from regblock.runtime.device import choose_device
from regblock.targets.registry import listing
from regblock.targets.target import Target, make_target
from regblock.toolchain.architectures import ARCHITECTURES, Architecture, host


def architecture_of(target: str) -> Architecture:
    return ARCHITECTURES[listing(target).architecture or host().name]


def target_name(name: str | None) -> str:
    return choose_device().target if name in (None, "native") else str(name)


def name_and_target(name: str | None, cpu: str | None = None) -> tuple[str, Target]:
    """The native one is as it would run here, tuning included."""
    if name in (None, "native") and cpu is None:
        device = choose_device()
        return device.target, target_of(device)
    return target_name(name), make_target(target_name(name), cpu=cpu)
