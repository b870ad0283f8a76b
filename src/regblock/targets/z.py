"""IBM Z's vector facility, from z14, the first with float32 vectors."""

from regblock.targets.fixed import FixedTarget


class Z14(FixedTarget):
    base_flags = ("-march=z14",)
    vector_bytes = 16
