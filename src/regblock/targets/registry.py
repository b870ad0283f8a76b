"""The targets by name, and the optional extensions that a name may add, as in `neon+dotprod+i8mm`."""

from collections.abc import Callable
from typing import NamedTuple

from regblock.errors import TargetError


class Extension(NamedTuple):
    """`features` are LLVM's names for what it enables, and `needs` the system's. Each may also be given by `alias`."""

    name: str
    features: tuple[str, ...]
    needs: tuple[str, ...]
    alias: str | None = None


def _plain(name: str) -> Extension:
    return Extension(name, (name,), (name,))


class Listing(NamedTuple):
    """`implementation` is a class in this package. `needs` are extensions, as runtime/c/cpu.c names them.

    One that adds an accelerator has the code and CPU records of the target that it `accelerates`.
    `gives_way` is an earlier target, and the vector length in bits at which that one is the better.
    """

    name: str
    architecture: str | None  # None: whichever the host is
    implementation: str
    needs: tuple[str, ...] = ()
    optional: tuple[Extension, ...] = ()
    accelerates: str | None = None
    gives_way: tuple[str, int] | None = None

    @property
    def vector_target(self) -> str:
        return self.accelerates or self.name


class Choice(NamedTuple):
    """A listing with some of its optional extensions, in the listing's order. `str` gives its one canonical name."""

    listing: Listing
    extensions: tuple[Extension, ...] = ()

    def __str__(self) -> str:
        return "+".join([self.listing.name, *(extension.name for extension in self.extensions)])

    @property
    def needs(self) -> tuple[str, ...]:
        added = (need for extension in self.extensions for need in extension.needs)
        return tuple(dict.fromkeys([*self.listing.needs, *added]))

    @property
    def unaccelerated(self) -> "Choice":
        return self._replace(listing=listing(self.listing.vector_target))

    def extended(self, is_usable: Callable[[str], bool]) -> "Choice":
        """With every optional extension whose needs are all usable."""
        return self._replace(extensions=tuple(e for e in self.listing.optional if all(map(is_usable, e.needs))))


_AVX2 = ("avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_AVX2_OPTIONS = (Extension("avx_vnni", ("avxvnni",), ("avx_vnni",), "vnni"),)
_AVX512_OPTIONS = (
    Extension("avx512_vnni", ("avx512vnni",), ("avx512_vnni",), "vnni"),
    Extension("avx512_bf16", ("avx512bf16",), ("avx512_bf16",), "bf16"),
)
_NEON_OPTIONS = (Extension("dotprod", ("dotprod",), ("asimddp",), "asimddp"), _plain("i8mm"), _plain("bf16"))
_SVE_OPTIONS = (
    Extension("i8mm", ("i8mm",), ("i8mm", "svei8mm"), "svei8mm"),
    Extension("bf16", ("bf16",), ("bf16", "svebf16"), "svebf16"),
)
_RISCV_OPTIONS = (_plain("zba"), _plain("zbb"))
_RVV_OPTIONS = (*_RISCV_OPTIONS, _plain("zvfhmin"), Extension("zvfh", ("zvfh", "zfhmin"), ("zvfh", "zfhmin")))
_Z_OPTIONS = (Extension("vxe2", ("vector-enhancements-2",), ("vxe2",), "z15"),)

# Within an architecture, weakest first.
LISTINGS = (
    Listing("scalar", None, "fixed.Scalar"),
    Listing("x86-64", "x86_64", "x86.Sse2"),
    Listing("avx2", "x86_64", "x86.Avx2", _AVX2, _AVX2_OPTIONS),
    Listing("avx512", "x86_64", "x86.Avx512", _AVX512, _AVX512_OPTIONS),
    Listing("neon", "aarch64", "arm.Neon", (), _NEON_OPTIONS),
    Listing("sve", "aarch64", "sve.Sve", ("sve",), _SVE_OPTIONS, gives_way=("neon", 128)),  # for fewer loads
    Listing("rv64gc", "riscv64", "fixed.Scalar", (), _RISCV_OPTIONS),
    Listing("rvv", "riscv64", "riscv.Rvv", ("v",), _RVV_OPTIONS),
    Listing("power8", "ppc64le", "power.Power8"),
    Listing("power9", "ppc64le", "power.Power9", ("arch_3_00",)),
    Listing("power10", "ppc64le", "power.Power10", ("arch_3_1", "mma")),
    Listing("z196", "s390x", "fixed.Scalar"),
    Listing("z14", "s390x", "z.Z14", ("vx", "vxe"), _Z_OPTIONS),
    Listing("nnpa", "s390x", "z.Z14", ("vx", "vxe"), _Z_OPTIONS, accelerates="z14"),  # zDNN says if NNPA is there
)


def ranked(architecture: str, vector_bits: int | None) -> list[Listing]:
    """An architecture's listings, weakest first. An accelerator loses precision, so it is left out."""
    listed = [each for each in LISTINGS if each.architecture in (None, architecture) and not each.accelerates]
    return sorted(listed, key=lambda each: any(other.gives_way == (each.name, vector_bits) for other in listed))


def parse_target(name: str) -> Choice:
    base, *added = (part.strip() for part in name.lower().split("+"))
    found = next((candidate for candidate in LISTINGS if candidate.name == base), None)
    if found is None:
        raise TargetError(f"unknown target {name!r}; choose native, {', '.join(known.name for known in LISTINGS)}")
    for word in added:
        if not any(word in (extension.name, extension.alias) for extension in found.optional):
            known = ", ".join(extension.name for extension in found.optional) or "none"
            raise TargetError(f"target {base} has no optional extension {word!r}; it has {known}")
    return Choice(found, tuple(each for each in found.optional if each.name in added or each.alias in added))


def listing(name: str) -> Listing:
    """The listing that a target's name starts with."""
    return parse_target(name).listing
