"""The registers in which each target holds a tile."""

from regblock.lang.machine import Registers

_BY_TARGET = {
    "x86-64": Registers(16, 128, fuses=False, splats_apart=True),
    "avx2": Registers(16, 256),
    "avx512": Registers(32, 512, masks_apart=True),
    "neon": Registers(32, 128),
    "sve": Registers(32, None, masks_apart=True),
    "rv64gc": Registers(32, 0, masks_apart=True),
    "rvv": Registers(32, None, groups=(1, 2, 4, 8), scalars_apart=True, addresses_apart=True),
    "power8": Registers(64, 128, splats_apart=True, addresses_apart=True),
    "power9": Registers(64, 128),
    "power10": Registers(64, 128, per_load=2, matrix_accumulators=8),
    "z196": Registers(16, 0, masks_apart=True),
    "z14": Registers(32, 128),
    # This one's code must suit any host, and x86-64 has the fewest registers and no fused multiply-add.
    "scalar": Registers(16, 0, fuses=False, masks_apart=True),
}


def registers_of(target: str) -> Registers:
    return _BY_TARGET[target]
