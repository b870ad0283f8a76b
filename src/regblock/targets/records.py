"""The numbers that suit a CPU model, kept apart from its instruction set."""

from dataclasses import dataclass

from regblock.lang.machine import Caches

KIB = 1024


@dataclass(frozen=True)
class Record:
    """`rows` by `vectors` is the register tile, and `row_panels` the panels that a one-row product reads at a time.

    A vector spans `tile_group` registers in a tile, and `stream_group` in other loops: RVV's LMUL, and elsewhere
    the same effect by unrolling. `caches` stands in when the machine's own can't be read.
    """

    name: str
    target: str
    rows: int
    vectors: int
    row_panels: int
    unroll: int
    caches: Caches
    tile_group: int = 1
    stream_group: int = 2
    prefetch: bool = False


# A target's first record is its default.
RECORDS = (
    Record("generic", "scalar", 3, 4, 2, 1, Caches(32 * KIB, 256 * KIB), stream_group=1),
    Record("generic", "avx2", 6, 2, 4, 4, Caches(32 * KIB, 512 * KIB), prefetch=True),
    Record("generic", "neon", 8, 3, 4, 2, Caches(64 * KIB, 1024 * KIB), prefetch=True),
    Record("generic", "rvv", 7, 1, 4, 4, Caches(32 * KIB, 256 * KIB), tile_group=4, stream_group=4),
    Record("power10", "power10", 8, 4, 4, 4, Caches(32 * KIB, 1024 * KIB)),
)


def default_record(target: str) -> Record:
    return next(record for record in RECORDS if record.target == target)
