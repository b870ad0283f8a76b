"""x86-64."""

from regblock.targets.fixed import FixedTarget


class Sse2(FixedTarget):
    vector_bytes = 16


class Avx2(FixedTarget):
    base_flags = ("-mavx2", "-mfma", "-mf16c", "-mbmi2")
    vector_bytes = 32


class Avx512(FixedTarget):
    base_flags = (*Avx2.base_flags, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
    vector_bytes = 64
