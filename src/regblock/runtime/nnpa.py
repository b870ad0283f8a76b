"""What a machine has of IBM Z's accelerator. c/zdnn.c does the asking, so it works under an emulator too."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from regblock.dtypes import DType
from regblock.runtime.program import EntryPoint, Port
from regblock.toolchain import clang, linker
from regblock.toolchain.architectures import Architecture
from regblock.zdnn import FAINTEST, LAYOUTS, OPERATORS, TELUM, TELUM_II, TYPES, Accelerator

if TYPE_CHECKING:
    from regblock.runtime.device import Device


def support_objects(architecture: Architecture) -> list[Path]:
    """What a library with accelerated regions must be linked with."""
    rows = []
    for each in OPERATORS.values():
        codes = ", ".join(map(str, (each.function_codes * 3)[:3]))
        rows.append(
            f'{{"zdnn_{each.symbol}", {each.block_format}, {TYPES[each.type]}, {LAYOUTS[each.layout]}, {{{codes}}}}}'
        )
    definitions = f"-DOPERATORS={', '.join(rows)}", f"-DFAINTEST={FAINTEST}f"
    return clang.objects([(clang.SUPPORT / "zdnn.c").read_text()], architecture, definitions)


def _version(number: int) -> str | None:
    """A last byte of 255 stands for any patch."""
    return ".".join("x" if part == 255 else str(part) for part in number.to_bytes(4, "big")[1:]) if number else None


@dataclass(frozen=True)
class Facility:
    """The library's answers, in the order of c/zdnn.c. Operators, types and layouts are sets of bits."""

    has_library: int
    version: int
    is_installed: int
    runnable_version: int
    operators: int
    types: int
    layouts: int
    limits: tuple[int, ...]
    largest_bytes: int

    @property
    def problem(self) -> str | None:
        """Why it can't be used."""
        if not self.has_library:
            return "IBM's library libzdnn.so.0 can't be loaded"
        if self.version >> 16 != 1:
            return f"libzdnn.so.0 is not a release 1 of zDNN (it reports {_version(self.version) or 'no version'})"
        if not self.is_installed:
            return "zDNN reports that the NNPA facility is not installed"
        return None if self.operators else "zDNN reports no usable NNPA function"

    @property
    def accelerator(self) -> Accelerator:
        names = tuple(name for index, name in enumerate(OPERATORS) if self.operators >> index & 1)
        generation = TELUM_II if any(OPERATORS[name].block_format for name in names) else TELUM
        return replace(generation, operators=names, limits=self.limits, largest_bytes=self.largest_bytes)

    def record(self) -> dict[str, Any]:
        return {
            "usable": self.problem is None,
            "problem": self.problem,
            "library_version": _version(self.version),
            "installed": bool(self.is_installed),
            "api_version": _version(self.runnable_version),
            "functions": list(self.accelerator.operators),
            "types": [name for name, bit in TYPES.items() if self.types & bit],
            "layouts": [name for name, bit in LAYOUTS.items() if self.layouts & bit],
            "largest_dimensions": list(self.limits),
            "largest_tensor_bytes": self.largest_bytes,
        }


def ask(device: "Device") -> Facility:
    """In the process where the device's programs run."""
    library = linker.link(support_objects(device.architecture), device.architecture)
    entry = EntryPoint(library, "regblock_zdnn_facts", [], [Port("", DType.int64, 1)], [])
    *facts, d4, d3, d2, d1, largest_bytes = device.load(entry, [], 1).run()[0].tolist()
    has_library, version, is_installed, runnable_version, operators, types, layouts = facts
    limits = d4, d3, d2, d1
    return Facility(
        has_library, version, is_installed, runnable_version, operators, types, layouts, limits, largest_bytes
    )
