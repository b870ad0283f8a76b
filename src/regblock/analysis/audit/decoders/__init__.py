"""One decoder per architecture. Each reads the spellings of GCC, clang and both objdumps."""

from regblock.analysis.audit.decoders import arm, power, riscv, x86, z
from regblock.analysis.audit.effects import Decoder

DECODERS: dict[str, Decoder] = {module.DECODER.architecture: module.DECODER for module in (riscv, power, z, arm, x86)}
