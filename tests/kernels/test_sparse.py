import numpy as np

from regblock.graph import build
from regblock.graph.sources import constant
from tests.support.devices import on_targets
from tests.support.graphs import assert_close, compiled, graph_of, kernels_of, noise, spec
from tests.support.images import Network
from tests.support.models import kernels_of_model

skipping_zeros = on_targets("avx2")


def layers(*weights):
    def function(x):
        first, second = (build.matmul(build.maximum(x, 0), constant(each)) for each in weights)
        return build.add(first, 1), build.apply("tanh", second)

    return function


@skipping_zeros
def test_any_share_of_zeros(device):
    weights = noise(150, 192) / 9, noise(150, 100) / 9
    assert kernels_of(graph_of(layers(*weights), spec(("n", 150))), device).count("sparse_gemm") == 2
    run = compiled(device, layers(*weights), spec(("n", 150)), threads=3)
    for rows, shift in (0, 0), (3, 0), (9, 0), (601, 0), (50, -2), (50, -9), (50, 9):
        x = noise(rows, 150) + shift
        x[5:6, 149], x[6:7, 0] = np.nan, np.inf
        first, second = (np.maximum(x, 0).astype(float) @ each for each in weights)
        for actual, expected in zip(run(x), (first + 1, np.tanh(second)), strict=True):
            assert_close(actual, expected)


@skipping_zeros
def test_weights_that_are_not_finite_meet_every_zero(device):
    weights = noise(64, 64), noise(64, 64, seed=1)
    weights[0][3, 4] = np.inf
    assert kernels_of(graph_of(layers(*weights), spec(("n", 64))), device).count("sparse_gemm") == 1


@skipping_zeros
def test_patches_of_a_rectified_image(device):
    net = Network("n", 20, "h", "w")
    net.convolution(net("Relu", "x"), 80, 20, 3, 3, strides=[3, 3], pads=[1, 1, 1, 1])
    assert "sparse_gemm" in kernels_of_model(net.content, device)
    net.check(device, (2, 20, 17, 31))
