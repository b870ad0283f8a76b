"""Seeded random graphs against ONNX's reference evaluator, with guard pages after every buffer.

RANDOM_GRAPHS=N runs more of them than the usual few.
"""

import os

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from regblock.executable import Executable
from regblock.source import Source

NODES = 30
SHAPES = {"a": ("n", 5, "m"), "b": ("n", "m"), "c": (3, "m", 7)}


class Grower:
    """Adds nodes that are valid for every choice of the symbolic extents, by evaluating each as it is added."""

    def __init__(self, seed):
        self.random, self.nodes, self.constants = np.random.default_rng(seed), [], {}
        self.worlds = [self.feed({"n": n, "m": m}) for n, m in ((2, 19), (3, 4), (1, 1))]
        self.names = list(SHAPES)

    def feed(self, sizes):
        shapes = {name: [sizes.get(extent, extent) for extent in shape] for name, shape in SHAPES.items()}
        return {name: self.noise(*shape) for name, shape in shapes.items()}

    def noise(self, *shape):
        return self.random.standard_normal(shape).astype(np.float32)

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def proposal(self):
        """An operator, its inputs as names or constants, and its attributes."""
        pick, x, other = self.pick, self.pick(self.names[-4:]), self.pick(self.names)
        shape = self.worlds[0][x].shape
        axis = int(self.random.integers(max(len(shape), 1)))
        last, few = (shape or [1])[-1], int(self.random.integers(1, 20))
        return pick(
            [
                (pick(["Add", "Sub", "Mul", "Max", "Min", "MatMul"]), [x, other], {}),
                (pick(["Add", "Mul"]), [pick([x, other]), self.noise(*pick([(), (last,), shape[-2:]]))], {}),
                (pick(["Relu", "Tanh", "Sigmoid", "Neg", "Abs", "Erf"]), [x], {}),
                ("MatMul", [x, self.noise(last, few) / 3], {}),
                ("MatMul", [self.noise(few, (shape[-2:] or [1])[0]) / 3, x], {}),
                ("Transpose", [x], {"perm": self.random.permutation(len(shape)).tolist() or [0]}),
                ("Reshape", [x, pick([[0, -1], [-1, last], [-1], [0, 1, -1], [-1, 5, 1]])], {}),
                ("Unsqueeze", [x, [axis]], {}),
                ("Expand", [x, pick([[2, 1, 1], [1, 3], [2, 1, 1, 1]])], {}),
                ("Slice", [x, *pick([([1], [99]), ([0], [-1]), ([-1], [99])]), [axis], [pick([1, 2])]], {}),
                ("Slice", [x, [-1], [-99], [axis], [pick([-1, -2])]], {}),
                ("Concat", [x, pick([x, other])], {"axis": axis}),
                ("Pad", [x, self.random.integers(0, 3, 2 * len(shape))], {"mode": pick(["constant", "edge"])}),
                ("Gather", [x, pick([0, -1, [0, -1, 0], [[2, 1]]])], {"axis": axis}),
                (pick(["ReduceSum", "ReduceMax", "ReduceMean"]), [x, [axis]], {"keepdims": pick([0, 1])}),
                ("Softmax", [x], {"axis": axis}),
                ("LayerNormalization", [x, self.noise(last)], {"epsilon": 0.1}),
                ("CumSum", [x, axis], {"reverse": pick([0, 1])}),
                (
                    "Conv",
                    [x, self.noise(few, (*shape, 1, 1)[1], *[3] * (len(shape) - 2)) / 3],
                    {"auto_pad": "SAME_UPPER"},
                ),
            ]
        )

    def model(self, nodes, inputs, constants, outputs):
        given = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in inputs.items()]
        wanted = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs]
        weights = [numpy_helper.from_array(array, name) for name, array in constants.items()]
        graph = helper.make_graph(nodes, "random", given, wanted, weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)

    def grow(self):
        operator, operands, attributes = self.proposal()
        name = f"t{len(self.nodes)}"
        constants = {f"{name}_{i}": np.asarray(each) for i, each in enumerate(operands) if not isinstance(each, str)}
        inputs = [each if isinstance(each, str) else f"{name}_{i}" for i, each in enumerate(operands)]
        node, read, results = (
            helper.make_node(operator, inputs, [name], **attributes),
            set(inputs) - constants.keys(),
            [],
        )
        try:
            for world in self.worlds:
                single = self.model([node], {each: world[each].shape for each in read}, constants, [name])
                onnx.shape_inference.infer_shapes(single, strict_mode=True)
                results += ReferenceEvaluator(single).run(None, {each: world[each] for each in read})
                first = world.get(inputs[0], results[-1])
                # The reference evaluator lets these two invalid cases through.
                if (operator == "LayerNormalization" and results[-1].shape != first.shape) or (
                    operator == "Gather" and not first.size
                ):
                    return
        except Exception:  # the proposal doesn't fit the shapes
            return
        if results[0].size and all(
            result.size < 20_000 and np.abs(result).max(initial=0) < 100 and result.ndim < 6 for result in results
        ):
            for world, result in zip(self.worlds, results, strict=True):
                world[name] = np.asarray(result, np.float32)
            self.nodes, self.constants, self.names = (
                [*self.nodes, node],
                self.constants | constants,
                [*self.names, name],
            )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_GRAPHS", 6))))
def test_a_random_graph(seed, device):
    grower = Grower(seed)
    while len(grower.nodes) < NODES:
        grower.grow()
    read = {name for node in grower.nodes for name in node.input}
    outputs = [name for name in grower.names[len(SHAPES) :] if name not in read or grower.random.random() < 0.1]
    content = grower.model(grower.nodes, SHAPES, grower.constants, outputs).SerializeToString()
    executable = Executable(Source(content), device, 2)
    for world in grower.worlds:
        for name, actual in zip(outputs, executable.run({name: world[name] for name in SHAPES}), strict=True):
            assert actual.shape == world[name].shape, name
            np.testing.assert_allclose(actual, world[name], rtol=1e-4, atol=1e-4, err_msg=name)
