import numpy as np
import pytest

import regblock
from regblock.graph import build
from regblock.graph.sources import constant
from tests.support.devices import hostile_rvv, on_targets
from tests.support.graphs import assert_close, compiled, graph_of, kernels_of, noise, spec
from tests.support.images import Network
from tests.support.models import model

WEIGHTS = noise(1004, 530) / 32  # K takes two unequal passes, and some columns are left over


def in_sixteen_bits(weights):
    return (weights.view(np.uint32) & 0xFFFF0000).view(np.float32), weights.astype(np.float16).astype(np.float32)


def products(*weights):
    return lambda x: [build.apply("negate", build.matmul(x, constant(-each))) for each in weights]


def assert_rows_close(actual, expected):
    """Each to a tolerance of its own largest magnitude."""
    peaks = np.abs(expected).max(axis=1, keepdims=True, where=np.isfinite(expected), initial=1e-300)
    assert_close(actual / peaks, expected / peaks)


@on_targets("neon", ("rvv", hostile_rvv(256), "rvv256"), "z14")
def test_on_other_vector_units(device):
    weights, x = in_sixteen_bits(noise(412, 920))[0], noise(251, 412)
    run = compiled(device, products(weights), spec(("m", 412)), threads=2)  # which share a group of panels
    (whole,), (few,) = run(x), run(x[:8])
    assert_rows_close(whole, x.astype(float) @ weights)
    assert not np.array_equal(whole[:8], few), "the plain method was taken"


def test_each_row_is_accurate_whatever_its_neighbours(device):
    weights = WEIGHTS, *in_sixteen_bits(WEIGHTS)
    function = products(*weights)
    assert kernels_of(graph_of(function, spec(("m", 1004))), device) == ["strassen_gemm"] * 3
    run = compiled(device, function, spec(("m", 1004), strided=True), threads=3)
    for rows in 0, 1, 47, 301, 902:
        x = noise(rows, 1004) * np.float32(10.0) ** np.random.default_rng(rows).integers(-30, 18, (rows, 1), np.int8)
        x[5::7] = 0
        for actual, each in zip(run(np.asfortranarray(x) if rows == 902 else x), weights, strict=True):
            assert_rows_close(actual, x.astype(float) @ each)


@pytest.mark.parametrize("value", [np.nan, -np.inf, 3e38])
def test_an_extreme_row_reaches_no_other(device, value):
    run, x = compiled(device, products(WEIGHTS), spec(("m", 1004)), threads=2), noise(600, 1004)
    x[597, 1000] = value
    assert_rows_close(run(x)[0], x.astype(float) @ WEIGHTS)


def test_uneven_weights_take_the_plain_method(device):
    faint_row, loud_column, blocks, infinite = (WEIGHTS.copy() for _ in range(4))
    faint_row[3] *= 1e-3
    loud_column[:, 3] *= 1e3
    blocks[:502, :265] = blocks[502:, 265:] = 0
    infinite[1, 1] = np.inf
    uneven = faint_row, loud_column, blocks, infinite, WEIGHTS * 1e20, np.eye(1004, dtype=np.float32)
    assert kernels_of(graph_of(products(*uneven), spec(("m", 1004))), device) == ["gemm"] * len(uneven)


def test_patches_of_an_image(device):
    net = Network("n", 64, "h", "w")
    net.convolution("x", 520, 64, 4, 4, strides=[4, 4])
    net.check(device, (2, 64, 60, 52), threads=1)


def test_deterministic_compute_rounds_alike_for_any_batch_and_threads():
    content, x = model("(float[m, 1004] x) => (float[] y) { y = MatMul(x, w) }", w=WEIGHTS), noise(600, 1004)

    def first_rows(rows, threads, is_deterministic):
        options = regblock.SessionOptions(threads, use_deterministic_compute=is_deterministic)
        return regblock.InferenceSession(content, options).run(None, {"x": x[:rows]})[0][:20]

    np.testing.assert_array_equal(first_rows(600, 1, True), first_rows(20, 16, True))
    assert not np.array_equal(first_rows(600, 1, False), first_rows(20, 16, False))
