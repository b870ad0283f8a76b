"""What predicting a K loop's cycles needs to know of a core. The figures are nominal: they rank tiles, no more."""

from typing import NamedTuple


class Pipeline(NamedTuple):
    """In a cycle the core starts `issue` instructions, of which `multipliers` multiply-add and `loads` load.

    `latency` is from one multiply-add to the next on the same accumulator. A unit takes `beats` cycles over each
    register. A core that is `in_order` waits for each load, about as long, before it multiplies.
    llvm-mca knows it as `llvm_name`.
    """

    llvm_name: str
    issue: int
    multipliers: int
    loads: int
    latency: int
    beats: int = 1
    in_order: bool = False
    matrix_units: int = 1
    matrix_latency: int = 4


SKYLAKE = Pipeline("skylake-avx512", 4, 2, 2, 4)
NEOVERSE_N1 = Pipeline("neoverse-n1", 4, 2, 2, 4)
NEOVERSE_N2 = Pipeline("neoverse-n2", 5, 2, 3, 4)
NEOVERSE_V1 = Pipeline("neoverse-v1", 8, 2, 2, 4)  # at SVE's 256 bits
NEOVERSE_V2 = Pipeline("neoverse-v2", 8, 4, 3, 4)
SPACEMIT_X60 = Pipeline("spacemit-x60", 2, 1, 1, 4, in_order=True)
SIFIVE_P670 = Pipeline("sifive-p670", 4, 2, 1, 6)
POWER8 = Pipeline("pwr8", 6, 2, 2, 6)
POWER9 = Pipeline("pwr9", 6, 2, 2, 7)
POWER10 = Pipeline("pwr10", 8, 4, 2, 5, matrix_units=2)
Z196 = Pipeline("z196", 3, 1, 2, 8)
Z14 = Pipeline("z14", 6, 2, 2, 7)
Z15 = Pipeline("z15", 6, 2, 2, 7)
Z16 = Pipeline("z16", 6, 2, 2, 7)
