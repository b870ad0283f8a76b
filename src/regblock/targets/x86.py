"""x86-64."""

from regblock.targets.fixed import FixedTarget


class Avx2(FixedTarget):
    flags = ("-mavx2", "-mfma", "-mf16c", "-mbmi2")
    vector_bytes = 32
