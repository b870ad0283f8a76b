"""Loads a folder that `regblock build` made. On its own architecture that needs only NumPy: no compiler, no cache."""

import ctypes
import json
from pathlib import Path
from typing import Any

from regblock.errors import InputError, ModelError, TargetError
from regblock.runtime import nnpa
from regblock.runtime.cpu import detect
from regblock.runtime.device import Device, place_of, requested_target
from regblock.runtime.manifest import BINDING, FORMAT, LIBRARY, PROGRAMS, WEIGHTS, check_file, read_manifest
from regblock.runtime.native import run_time
from regblock.runtime.program import Program
from regblock.runtime.store import Compiled, entry_from_record
from regblock.runtime.weights import map_weights
from regblock.targets.registry import listing, ranked
from regblock.toolchain.architectures import ARCHITECTURES, host
from regblock.variants import Variant

_BUILDS: dict[Path, list[int]] = {}


def _spelling(folder: Path, build: int) -> Path:
    """The loader knows a library by its path, so each build that has stood in one place gets a spelling of its own."""
    builds = _BUILDS.setdefault(folder, [])
    if build not in builds:
        builds.append(build)
    return folder.joinpath(*("..", folder.name) * builds.index(build))


class BuiltFolder:
    """Everything is checked and opened at once, so that a later build in the same place can't get mixed in."""

    def __init__(self, folder: Path) -> None:
        self.manifest = read_manifest(folder)
        if (older := self.manifest["format"]) < FORMAT:
            raise ModelError(f"{folder} has format {older}, but this regblock reads {FORMAT}. Build it again")
        for name in (PROGRAMS, WEIGHTS, LIBRARY, BINDING):
            check_file(folder, self.manifest, name)
        self.folder, self._path = folder, _spelling(folder.resolve(), self.manifest["crc32"])
        self.architecture = ARCHITECTURES[self.manifest["architecture"]]
        record = json.loads((folder / PROGRAMS).read_bytes())
        self.interface: dict[str, Any] = record["interface"]
        self._variants: dict[str, dict[str, Any]] = record["targets"]
        self._weights = map_weights(folder / WEIGHTS, record["weights"])
        if self.architecture == host():
            try:
                run_time(self._path / BINDING)
                ctypes.CDLL(str(self._path / LIBRARY))
            except OSError as error:
                raise TargetError(f"can't load the code in {folder}: {error}") from error

    def choose_device(self, name: str | None = None) -> Device:
        """The best target held that can run here. Another architecture's is emulated only when asked for by name."""
        requested, held = requested_target(name), self.manifest["targets"]
        names = ", ".join(each["name"] for each in held)
        if requested is not None:  # `rvv` stands for `rvv+zvfh` too
            held = [each for each in held if f"{each['name']}+".startswith(f"{requested}+")]
        if not held:
            raise TargetError(f"{self.folder} holds {names}, not {requested}")
        if self.architecture == host():
            launcher, cpu = None, detect(self._path / BINDING)
        elif requested and requested.listing.architecture:
            _, launcher, cpu = place_of(requested)
        else:
            raise TargetError(
                f"{self.folder} is for another CPU: it was built for {self.architecture.name}, and this machine is "
                f"{host().name}. To run it under QEMU, name one of its targets: {names}"
            )
        order = [each.name for each in ranked(self.architecture.name, cpu.vector_bits)]
        for each in sorted(held, key=lambda each: -order.index(listing(each["name"]).vector_target)):
            if not cpu.lacks(each["needs"]):
                return Device(each["name"], self.architecture, launcher=launcher)
        lacking = (f"{each['name']} needs {', '.join(cpu.lacks(each['needs']))}" for each in held)
        reasons = "; ".join([*lacking, "this process can't use that", *cpu.notes])
        raise TargetError(f"{self.folder} is for another CPU: {reasons}")

    def require_precision(self, device: Device, precision: str | None) -> None:
        held = next(each["precision"] for each in self.manifest["targets"] if each["name"] == device.target)
        if precision not in (None, held):
            raise InputError(f"{self.folder} was built with precision {held}; build it again for {precision}")

    def facility(self, device: Device) -> nnpa.Facility:
        """What the folder's own code finds of NNPA."""
        return nnpa.ask(device, self._path / LIBRARY, self._path / BINDING)

    def load(self, variant: Variant, device: Device, threads: int) -> Program:
        """Packs the weights for the device, which comes from `choose_device`."""
        if device.target not in self._variants:
            raise TargetError(f"{self.folder} holds {', '.join(self._variants)}, not {device.target}")
        records = self._variants[device.target]["usual" if variant.optimistic else "general"]
        entries = {
            name: entry_from_record(record, self._path)._replace(run_time=self._path / BINDING)
            for name, record in records.items()
        }
        constants = {
            name: [None if index is None else self._weights[index] for index in record["weights"]]
            for name, record in records.items()
        }
        return Compiled(entries, constants).load(device, threads)
