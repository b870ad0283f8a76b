import itertools

import numpy as np
import pytest

import regblock
from tests.support.graphs import noise
from tests.support.models import assert_matches_reference, model


def test_declared_names_are_not_trusted_and_unknown_extents_broadcast():
    content = model("(float[n,m] a, float[n,m] b) => (float[n,m] y) { y = Add(a, b) }")
    shapes = [((3, 20), (3, 20)), ((1, 20), (3, 1)), ((3, 1), (3, 20)), ((0, 2), (1, 2))]
    assert_matches_reference(content, *({"a": noise(*a), "b": noise(*b, seed=1)} for a, b in shapes))
    with pytest.raises(regblock.InputError, match=r"'y' \(Add\): extents 3 and 2 can't be broadcast"):
        regblock.InferenceSession(content).run(None, {"a": noise(3, 4), "b": noise(2, 4)})


def test_slices_with_bounds_from_data():
    text = "(float[n] x, int64[1] a, int64[1] b, int64[1] step) => (float[m] y) { y = Slice(x, a, b, axis, step) }"
    bounds = [-(2**63), -9, -5, -1, 0, 2, 5, 9, 2**62]
    feeds = [
        {"x": noise(size), "a": np.array([a]), "b": np.array([b]), "step": np.array([step])}
        for size, a, b, step in itertools.product([0, 5], bounds, bounds, [1, 3, -1, -2])
    ]
    session = regblock.InferenceSession(model(text, axis=[0]))
    for feed in feeds:
        start = max(feed["a"][0], -len(feed["x"]))  # ONNX clamps a start to the first element even going backwards
        assert np.array_equal(session.run(None, feed)[0], feed["x"][start : feed["b"][0] : feed["step"][0]])


def test_shape_arithmetic_and_reshape_from_data():
    text = """(float[b,s,6] x, int64[2] wanted) => (float[?,?,?] y, float[?,?] z, int64[?] steps) {
        shape = Shape(x)
        length = Gather(shape, one)
        listed = Unsqueeze(length, zeros)
        target = Concat<axis=0>(rest, listed, rest_of_row)
        y = Reshape(x, target)
        z = Reshape(x, wanted)
        steps = Range(one, length, one)
    }"""
    content = model(text, one=np.int64(1), zeros=[0], rest=[-1], rest_of_row=[3])
    cases = [((2, 5, 6), [0, -1]), ((1, 1, 6), [3, 2]), ((4, 3, 6), [-1, 9])]
    assert_matches_reference(content, *({"x": noise(*shape), "wanted": np.array(wanted)} for shape, wanted in cases))


def test_an_input_that_decides_an_axis_is_specialised_on():
    content = model("(float[a,b] x, int64[1] axes) => (float[?] y) { y = ReduceSum<keepdims=0>(x, axes) }")
    assert_matches_reference(content, *({"x": noise(3, 4), "axes": np.array([axis])} for axis in (0, 1, 0)))
