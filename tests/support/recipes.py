"""What random graphs are grown from: single operators, and the patterns that passes look for, with variations.

Each takes a `Grower` and two of its tensors. All are continuous, so that rounding can't change a result much.
"""

import numpy as np

from tests.support.growing import Unfit

LOWEST = float(np.finfo(np.float32).min)


def _axis(g, x):
    rank = len(g.shape(x))
    return int(g.random.integers(-rank, rank)) if rank else 0


def _last(g, x):
    return (g.shape(x) or [1])[-1]


def _few(g):
    return int(g.random.integers(1, 40))


def _broadcastable(g, x):
    shape = [g.pick([extent, 1]) for extent in g.shape(x)]
    return g.noise(*shape[g.random.integers(len(shape) + 1) :])


def _image(g, x):
    """Its channels and its number of spatial axes."""
    if len(g.shape(x)) < 3:
        raise Unfit
    return g.shape(x)[1], len(g.shape(x)) - 2


def unary(g, x, other):
    names = "Relu Tanh Sigmoid Neg Abs Erf LeakyRelu Elu Softplus HardSigmoid HardSwish Softsign Mish Sin Atan"
    return g.add(g.pick(names.split()), x)


def binary(g, x, other):
    operands = [x, g.pick([other, _broadcastable(g, x), g.pick([0.0, 1.0, 0.5])])]
    return g.add(g.pick(["Add", "Sub", "Mul", "Max", "Min"]), *operands[:: g.pick([1, -1])])


def arithmetic(g, x, other):
    match g.pick(range(4)):
        case 0:
            return g.add("Div", x, g.add("Sqrt", g.add("Add", g.add("Pow", other, 2.0), 1.0)))
        case 1:
            return g.add("Clip", x, g.pick([0.0, -1.0]), g.pick([6.0, 0.5]))
        case 2:
            return g.add("Where", g.add("Greater", x, 0.0), x, g.add("Mul", x, other))
    return g.add("Where", _broadcastable(g, x) > 0, x, g.pick([other, 2.0]))


def product(g, x, other):
    depth = (g.shape(x)[-2:] or [1])[0]
    right, left = g.noise(_last(g, x), _few(g)) / 3, g.noise(_few(g), depth) / 3
    match g.pick(range(5)):
        case 0:
            return g.add("MatMul", *g.pick([(x, other), (left, x), (x, right[:, 0])]))
        case 1:
            return g.add("Gemm", x, right.T, g.noise(right.shape[1]), alpha=0.5, beta=2.0, transB=1)
        case 2:
            return g.add("Einsum", x, g.pick([x, other]), equation=g.pick(["...ik,...jk->...ij", "abc,abd->dac"]))
    return g.add("Add", g.add("MatMul", x, right), g.noise(right.shape[1]))


def view(g, x, other):
    axis, order = _axis(g, x), g.random.permutation(len(g.shape(x))).tolist() or [0]
    operator, operands, attributes = g.pick(
        [
            *[("Transpose", [], {"perm": order})] * 3,
            ("Reshape", [g.pick([[0, -1], [-1, _last(g, x)], [-1], [0, 1, -1], [-1, 5, 1], [0, 2, -1, 2]])], {}),
            ("Flatten", [], {"axis": axis}),
            ("Unsqueeze", [[axis]], {}),
            ("Squeeze", [[axis]], {}),
            ("Expand", [g.pick([[2, 1, 1], [1, 3], [2, 1, 1, 1]])], {}),
            ("Slice", [*g.pick([([1], [99]), ([0], [-1]), ([-1], [99])]), [axis], [g.pick([1, 2])]], {}),
            ("Slice", [[-1], [-99], [axis], [g.pick([-1, -2])]], {}),
            ("Split", [], {"axis": axis, "num_outputs": 2, "results": 2}),
            ("DepthToSpace", [], {"blocksize": 2, "mode": g.pick(["DCR", "CRD"])}),
        ]
    )
    return g.add(operator, x, *operands, **attributes)


def copy(g, x, other):
    axis, rank = _axis(g, x), len(g.shape(x))
    places = g.random.integers(-1, 1, [1] * rank)
    operator, operands, attributes = g.pick(
        [
            ("Concat", [g.pick([x, other])], {"axis": axis}),
            ("Pad", [g.random.integers(0, 3, 2 * rank)], {"mode": g.pick(["constant", "edge", "reflect", "wrap"])}),
            ("Gather", [g.pick([0, -1, [0, -1, 0], [[2, 1]]])], {"axis": axis}),
            ("Tile", [g.random.integers(1, 3, rank)], {}),
            ("Trilu", [g.pick([-1, 0, 2])], {"upper": g.pick([0, 1])}),
            ("ScatterElements", [places, g.noise(*places.shape)], {"axis": axis, "reduction": g.pick(["none", "add"])}),
            ("TopK", [[g.pick([1, 3])]], {"axis": axis, "largest": g.pick([0, 1]), "results": 2}),
            ("Resize", ["", np.float32([1, 1, 2, 1.5][:rank])], {"mode": g.pick(["nearest", "linear"])}),
        ]
    )
    return g.add(operator, x, *operands, **attributes)


def from_shapes(g, x, other):
    shape = g.add("Cast", g.add("Cast", g.add("Shape", g.pick([x, other])), to=g.pick([6, 7])), to=7)
    extent = g.add("Gather", shape, g.pick([0, -1]))
    match g.pick(range(5)):
        case 0:
            return g.add("Reshape", x, g.add("Concat", [-1], g.add("Unsqueeze", extent, [0]), axis=0))
        case 1:
            return g.add("Expand", x, shape)
        case 2:
            return g.add("Slice", x, [0], g.add("Unsqueeze", g.add("Div", g.add("Add", extent, 1), 2), [0]), [-1])
        case 3:
            return g.add("Add", x, g.add("Cast", g.add("Range", 0, extent, 1), to=1))
    return g.add("Div", x, g.add("Cast", extent, to=1))


def reduction(g, x, other):
    axis = _axis(g, x)
    names = [f"Reduce{each}" for each in "Sum Max Min Mean L1 L2 LogSumExp SumSquare".split()]
    operator, operands, attributes = g.pick(
        [
            *[(g.pick(names), [g.pick([[axis], [0, -1], [1, 2]])], {"keepdims": g.pick([0, 1])})] * 3,
            (g.pick(["Softmax", "LogSoftmax"]), [], {"axis": axis}),
            ("LayerNormalization", [g.noise(_last(g, x))], {"epsilon": 0.1}),
            ("CumSum", [axis], {"reverse": g.pick([0, 1]), "exclusive": g.pick([0, 1])}),
        ]
    )
    return g.add(operator, x, *operands, **attributes)


def _windows(g, rank):
    padding = g.pick([{"auto_pad": "SAME_UPPER"}, {"pads": [1] * 2 * rank}, {"pads": [0] * rank + [2] * rank}])
    return {"strides": [g.pick([1, 1, 2]) for _ in range(rank)], **padding}


def convolution(g, x, other):
    channels, rank = _image(g, x)
    groups = g.pick([1, 1, 2, channels])
    count, sizes = groups * (_few(g) if groups < 3 else g.pick([1, 2])), [g.pick([1, 2, 3, 3, 3])] * rank
    if g.random.random() < 0.2:
        return g.add("ConvTranspose", x, g.noise(channels, g.pick([1, 4]), *sizes) / 3, strides=[2] * rank)
    if g.random.random() < 0.3:
        x = g.add("Pad", x, [0, 0, *[1] * rank] * 2, g.pick([0.0, 1.0]))
    weights = g.noise(count, channels // groups, *sizes) / 6
    y = g.add(
        "Conv", x, weights, g.noise(count), group=groups, dilations=[g.pick([1, 1, 2])] * rank, **_windows(g, rank)
    )
    if g.random.random() < 0.5:
        y = g.add("BatchNormalization", y, *g.noise(3, count), 1 + np.abs(g.noise(count)))
    return g.add("Relu", y)


def pooling(g, x, other):
    channels, rank = _image(g, x)
    match g.pick(range(4)):
        case 0:
            return g.add(g.pick(["GlobalAveragePool", "GlobalMaxPool"]), x)
        case 1:
            return g.add("InstanceNormalization", x, *g.noise(2, channels), epsilon=0.1)
    return g.add(g.pick(["MaxPool", "AveragePool"]), x, kernel_shape=[3] * rank, **_windows(g, rank))


def spelled_norm(g, x, other):
    first, second = (g.pick([-1, -1, -1, _axis(g, x)]) for _ in range(2))
    centred = g.pick([x, g.add("Sub", x, g.add("ReduceMean", x, [first]))])
    squares = g.add(*g.pick([("Pow", centred, 2.0), ("Mul", centred, centred), ("Mul", centred, x)]))
    variance = g.add("ReduceMean", squares, [second], keepdims=g.pick([1, 1, 1, 0]))
    spread = g.add("Sqrt", g.add("Add", variance, g.pick([0.1, 0.5 + np.abs(_broadcastable(g, x))])))
    return g.add("Mul", g.add("Div", g.pick([centred, centred, other]), spread), _broadcastable(g, x))


def spelled_gelu(g, x, other):
    gate = g.add("Add", g.add("Erf", g.add("Div", x, np.full([1] * g.pick([0, 0, 4]), 2**0.5, np.float32))), 1.0)
    return g.add("Mul", g.add("Mul", g.pick([x, x, other]), gate), 0.5)


def spelled_attention(g, x, other):
    if (rank := len(g.shape(x))) < 2:
        raise Unfit
    keys = g.add("Tanh", g.add("MatMul", g.pick([x, x, other]), g.noise(_last(g, x), _last(g, x)) / 3))
    scores = g.add("MatMul", x, g.add("Transpose", keys, perm=[*range(rank - 2), rank - 1, rank - 2]))
    scores = g.add(g.pick(["Mul", "Div"]), scores, g.pick([0.5, 2.0, -1.0]))
    mask = _broadcastable(g, scores)
    match g.pick(range(4)):
        case 0:
            scores = g.add("Add", scores, np.where(mask > 0, np.float32(LOWEST), mask))
        case 1:
            scores = g.add("Where", mask > 0, scores, LOWEST)
        case 2:  # a causal mask of any size
            zeros = g.add("ConstantOfShape", g.add("Shape", scores, start=-2))
            scores = g.add("Add", scores, g.add("Trilu", g.add("Add", zeros, LOWEST), 1))
    mixed = g.add("MatMul", g.add("Softmax", scores, axis=g.pick([-1, -1, -1, -2])), g.pick([keys, x]))
    return g.add("Gather", mixed, g.pick([0, -1]), axis=1) if g.random.random() < 0.3 else mixed


RECIPES = [unary, arithmetic, from_shapes, pooling, spelled_norm, spelled_gelu]
RECIPES += [binary, product, copy, reduction, convolution, spelled_attention] * 2 + [view] * 3
