"""Grows random graphs that are valid for any symbolic extents, by evaluating each node as it is added."""

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

SHAPES = {"a": ("n", 5, "m"), "b": ("n", "m"), "c": (3, "m", 7), "d": ("n", 16, "m", 6)}


class Unfit(Exception):
    """A node doesn't fit its inputs in some world, or its result is too large, or the two references differ on it."""


def _model(nodes, inputs, constants, outputs):
    """`inputs` gives each one's type and shape."""
    given = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
        for name, (dtype, shape) in inputs.items()
    ]
    weights = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "random", given, [*map(helper.make_empty_tensor_value_info, outputs)], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)


def _evaluate(model, feeds):
    """The reference evaluator's results. It lets some invalid nodes through, so ONNX Runtime must agree."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        others = [session.run(None, feed)[0] for feed in feeds]
        assert others[0].size and all(each.size < 20_000 and each.ndim < 6 for each in others)
        results = [np.asarray(ReferenceEvaluator(model).run(None, feed)[0]) for feed in feeds]
        for result, other in zip(results, others, strict=True):
            assert result.shape == other.shape and np.allclose(result, other, 1e-5, 1e-5)
    except Exception as error:
        raise Unfit from error
    return [result.astype(other.dtype) for result, other in zip(results, others, strict=True)]


class Grower:
    """Each world holds every tensor's value for one choice of the extents. `names` are the modest float tensors."""

    def __init__(self, seed):
        self.random, self.nodes, self.constants = np.random.default_rng(seed), [], {}
        self.worlds = [self.feed({"n": n, "m": m}) for n, m in ((2, 19), (3, 4), (1, 1))]
        self.names = list(SHAPES)

    def feed(self, sizes):
        return {name: self.noise(*(sizes.get(extent, extent) for extent in shape)) for name, shape in SHAPES.items()}

    def noise(self, *shape):
        return self.random.standard_normal(shape).astype(np.float32)

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def shape(self, name):
        return self.worlds[0][name].shape

    def add(self, operator, *operands, results=1, **attributes):
        """Operands are names or constants. Gives the name of the first of the node's `results`."""
        name = f"t{len(self.nodes)}"
        constants = {
            f"{name}_{index}": np.asarray(each, np.float32 if isinstance(each, float) else None)
            for index, each in enumerate(operands)
            if not isinstance(each, str)
        }
        inputs = [each if isinstance(each, str) else f"{name}_{index}" for index, each in enumerate(operands)]
        node = helper.make_node(operator, inputs, [name + "_unused" * index for index in range(results)], **attributes)
        feeds = [{each: world[each] for each in inputs if each in world} for world in self.worlds]
        types = {each: (array.dtype, [None] * array.ndim) for each, array in feeds[0].items()}
        values = _evaluate(_model([node], types, constants, [name]), feeds)
        for world, value in zip(self.worlds, values, strict=True):
            world[name] = value
        self.nodes, self.constants = [*self.nodes, node], self.constants | constants
        if all(value.dtype == np.float32 and np.abs(value).max(initial=0) < 100 for value in values):
            self.names = [*self.names, name]
        return name

    def grow(self, recipe):
        """`recipe` adds nodes, and gives the name of its result. If that fails, none of them stays."""
        before = self.nodes, self.constants, self.names
        x = self.pick(self.pick([self.names[-3:]] * 3 + [self.names]))
        try:
            if recipe(self, x, self.pick(self.names)) not in self.names:
                raise Unfit
        except Unfit:
            self.nodes, self.constants, self.names = before

    def finish(self):
        """The model's bytes and its outputs: what nothing reads, and some tensors from inside."""
        read = {name for node in self.nodes for name in node.input}
        outputs = [name for name in self.names[len(SHAPES) :] if name not in read or self.random.random() < 0.1]
        inputs = {name: (np.float32, shape) for name, shape in SHAPES.items()}
        return _model(self.nodes, inputs, self.constants, outputs).SerializeToString(), outputs
