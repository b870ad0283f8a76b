"""Every target as a device whose buffers end at guard pages and start as NaN, in a process of its own."""

import pytest

from regblock.runtime.device import Device, choose_device
from regblock.targets.registry import LISTINGS, listing
from regblock.toolchain import emulator
from regblock.toolchain.architectures import ARCHITECTURES, host

# So small that modest shapes span several cache blocks.
SMALL_CACHES = (4096, 32768)


def hostile_rvv(vlen):
    """The legal behaviours that QEMU's defaults hide: a halved `vl`, and ones in tail and masked lanes."""
    return f"rv64,v=true,vlen={vlen},rvv_vl_half_avl=true,rvv_ta_all_1s=true,rvv_ma_all_1s=true"


def guarded(target, cpu=None, caches=SMALL_CACHES):
    architecture = ARCHITECTURES[listing(target).architecture or host().name]
    if architecture == host():
        return Device(choose_device(target).target, architecture, caches, (), guard_pages=True)
    launcher = emulator.command(architecture)
    if cpu:
        launcher[2] = cpu
    return Device(target, architecture, caches, tuple(launcher), guard_pages=True)


def _parameters(vector_lengths):
    plain = [pytest.param((each.name,), id=each.name) for each in LISTINGS if each.name != "rvv"]
    return plain + [pytest.param(("rvv", hostile_rvv(vlen)), id=f"rvv{vlen}") for vlen in vector_lengths]


# Each gives the test a `device` argument.
on_every_target = pytest.mark.parametrize("device", _parameters([256]), indirect=True)
on_every_vector_length = pytest.mark.parametrize("device", _parameters([128, 256, 512, 1024]), indirect=True)
