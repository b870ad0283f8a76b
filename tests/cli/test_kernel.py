import ctypes
import json

import numpy as np
import pytest
from click.testing import CliRunner

from regblock.cli.main import main
from regblock.runtime.cpu import detect
from regblock.runtime.device import choose_device
from regblock.targets.target import make_target
from regblock.toolchain import clang
from tests.support.graphs import assert_close, noise


def kernel(options):
    return CliRunner().invoke(main, ["kernel", *options.split()], catch_exceptions=False)


def report(options):
    return json.loads(kernel(f"{options} --json").stdout)


def test_four_by_thirty_two_fits_rvv_and_eight_by_thirty_two_spills():
    small, large = (report(f"--target rvv --vlen 256 --tile {tile} --lmul 1") for tile in ("4x32", "8x32"))
    assert [small[key] for key in ("accumulator_registers", "loads_per_mac", "fits", "spills")] == [
        16,
        0.28125,
        True,
        0,
    ]
    assert (large["registers_needed"], large["fits"]) == (36, False) and large["spills"] > 0
    done = kernel("--target rvv --vlen 256 --tile 8x32 --lmul 1")
    assert done.exit_code == 1 and "does not fit" in done.stdout and "vs1r.v" in done.stdout


@pytest.mark.parametrize(
    ("target", "fitting", "spilling"),
    [
        ("rvv --lmul 4", "7x32", "8x32"),
        ("rvv --lmul 8 --vlen 128", "3x32", "4x32"),
        ("power10", "8x16", "12x12"),
        ("power9", "12x16", "16x16"),
        ("z14", "6x16", "8x16"),
        ("neon", "8x12", "8x16"),
        ("sve --vlen 128", "8x12", "8x16"),
        ("x86-64", "4x8", "8x8"),
        ("avx2", "4x24", "5x24"),
        ("avx512", "14x32", "16x32"),
        ("rv64gc", "6x4", "8x4"),
    ],
)
def test_the_budget_foretells_what_compiling_finds(target, fitting, spilling):
    for tile, fits in ((fitting, True), (spilling, False)):
        found = report(f"--target {target} --tile {tile}")
        assert (found["fits"], found["spills"] == 0) == (fits, fits), tile


def test_an_epilogue_counts_its_groups_and_the_mask():
    relu, gelu = (report(f"--target rvv --tile 7x32 --epilogue {each}") for each in ("bias+relu", "gelu"))
    assert (relu["epilogue_registers"], relu["fits"], relu["epilogue_in_registers"]) == (4, True, True)
    assert gelu["registers_needed"] > 32 and not gelu["epilogue_in_registers"] and gelu["spills"] == 0


def test_the_table_ranks_by_cycles_and_not_by_loads():
    tiles = report("--target rvv --cpu sifive-p670 --vlen 128 --top 2")["tiles"]
    speeds, loads = ([each[key] for each in tiles] for key in ("predicted_macs_per_cycle", "loads_per_mac"))
    assert {each["lmul"] for each in tiles} == {1, 2, 4, 8}
    assert speeds == sorted(speeds, reverse=True) and loads != sorted(loads)
    assert all(each["fits"] and each["llvm_mca_cycles"] > 0 for each in tiles)
    assert [each["spills"] for each in tiles[:2]] == [0, 0]  # further down, clang may spill a tile that fits


def test_emitted_c_stands_alone_and_computes_the_tile(tmp_path):
    device = choose_device()
    length = "" if make_target(device.target).registers.bits is not None else f"--vlen {detect().vector_bits}"
    width = 64
    source = kernel(f"--tile 3x{width} {length} --epilogue bias+relu+residual --emit c").stdout
    (built,) = clang.objects([source], device.architecture, make_target(device.target).flags)
    clang.run("ld.lld", "-shared", built, "-o", tmp_path / "tile.so")
    arrays = a, b, c, bias, residual = [
        noise(*shape) for shape in ((3, 256), (37, width), (3, width), (width,), (3, width))
    ]
    ctypes.CDLL(tmp_path / "tile.so").tile(*(ctypes.c_void_p(each.ctypes.data) for each in arrays), ctypes.c_int64(37))
    assert_close(c, np.maximum(a[:, :37] @ b + bias, 0) + residual)


def test_emitted_assembly_is_the_targets():
    assert "xvf32gerpp" in kernel("--target power10 --emit asm").stdout


@pytest.mark.parametrize(
    "options",
    [
        "--tile 0x8",
        "--tile four",
        "--target rvv --tile 4x12",
        "--target rvv --tile 4x32 --lmul 3",
        "--target rvv --vlen 100",
        "--target z14 --vlen 256",
        "--target z14 --lmul 2",
        "--target z14 --tile 9999x9996",
        "--dtype complex",
        "--epilogue softmax",
        "--target rvv --cpu z16",
    ],
)
def test_bad_use_is_refused(options):
    done = kernel(options)
    assert done.exit_code == 2 and done.stderr.startswith("error:")
