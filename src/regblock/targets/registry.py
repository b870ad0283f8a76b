"""The targets by name."""

from dataclasses import dataclass

from regblock.errors import TargetError


@dataclass(frozen=True)
class Listing:
    """`implementation` is a class in this package. `needs` are extensions, as runtime/c/cpu.c names them."""

    name: str
    architecture: str | None  # None: whichever the host is
    implementation: str
    needs: tuple[str, ...] = ()


# Within an architecture, weakest first.
LISTINGS = (
    Listing("scalar", None, "fixed.Scalar"),
    Listing("avx2", "x86_64", "x86.Avx2", ("avx2", "fma", "f16c", "bmi2")),
    Listing("neon", "aarch64", "arm.Neon"),
    Listing("rvv", "riscv64", "riscv.Rvv", ("v",)),
    Listing("power10", "ppc64le", "power.Power10", ("arch_3_1", "mma")),
)


def listing(name: str) -> Listing:
    for candidate in LISTINGS:
        if candidate.name == name:
            return candidate
    raise TargetError(f"unknown target {name!r}; choose native, {', '.join(known.name for known in LISTINGS)}")
