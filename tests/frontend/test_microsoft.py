"""ONNX Runtime's own operators, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx.helper import make_graph, make_model, make_node, make_opsetid, make_tensor_value_info

from tests.support.graphs import noise
from tests.support.models import assert_matches_reference, tokens


def check(*cases):
    """Each case is (operator, inputs, outputs, attributes). They make one model, so that they compile together."""
    nodes, feed, outputs = [], {}, []
    for number, (name, inputs, wanted, attributes) in enumerate(cases):
        names = ["" if array is None else f"in{number}_{index}" for index, array in enumerate(inputs)]
        feed |= {key: np.asarray(array) for key, array in zip(names, inputs, strict=True) if key}
        results = [f"out{number}_{index}" if kind else "" for index, kind in enumerate(wanted)]
        outputs += [make_tensor_value_info(key, kind, None) for key, kind in zip(results, wanted, strict=True) if key]
        domain = "" if name == "Simplified" + NORM else "com.microsoft"
        nodes.append(make_node(name, names, results, domain=domain, **attributes))
    inputs = [
        make_tensor_value_info(k, onnx.helper.np_dtype_to_tensor_dtype(v.dtype), v.shape) for k, v in feed.items()
    ]
    opsets = [make_opsetid("", 14), make_opsetid("com.microsoft", 1)]
    proto = make_model(make_graph(nodes, "test", inputs, outputs), opset_imports=opsets, ir_version=9)
    assert_matches_reference(proto.SerializeToString(), feed)


NORM, F, INT = "LayerNormalization", onnx.TensorProto.FLOAT, onnx.TensorProto.INT32
X, Y, ROW = noise(2, 5, 32), noise(2, 5, 32, seed=1), noise(32)
ANGLES = noise(20, 8)
COS, SIN = np.cos(ANGLES), np.sin(ANGLES)


def ints(values):
    return np.array(values, np.int32)


def test_layers():
    given = {name: ints(array % 7) for name, array in tokens(5, 3).items()}
    tables = [noise(rows, 32) for rows in (7, 6, 2)]
    check(
        ("Simplified" + NORM, [X, ROW], [F], {}),
        ("Skip" + NORM, [X, Y[:1], ROW, -ROW, ROW / 2], [F, 0, 0, F], {}),
        ("SkipSimplified" + NORM, [X, Y, ROW, -ROW], [F, 0, 0, F], {"epsilon": 0.1}),
        (
            "Embed" + NORM,
            [given["input_ids"], given["attention_mask"], *tables, ROW, -ROW, given["attention_mask"]],
            [F, INT, F],
            {},
        ),
        ("Gelu", [X], [F], {}),
        ("BiasGelu", [X, ROW], [F], {}),
        ("FastGelu", [X, ROW], [F], {}),
        ("QuickGelu", [X], [F], {}),
        ("FusedMatMul", [X, Y], [F], {"transB": 1, "alpha": 0.5}),
        ("FusedMatMul", [X, Y], [F], {"transA": 1, "transBatchA": 1, "transBatchB": 1}),
    )


def test_rotary_embedding():
    positions = np.arange(10).reshape(2, 5)
    check(
        ("RotaryEmbedding", [X, positions, COS, SIN], [F], {}),
        ("RotaryEmbedding", [noise(2, 3, 5, 16), [4], COS, SIN], [F], {"interleaved": 1}),
        ("RotaryEmbedding", [X, positions, COS[:, :4], SIN[:, :4]], [F], {"num_heads": 2, "rotary_embedding_dim": 8}),
    )


def test_attention():
    weights, bias, heads = noise(32, 96) / 5, noise(96), {"num_heads": 2}
    mask = ints(noise(2, 8) > -0.5)
    past = [noise(2, 2, 3, 16, seed=seed) for seed in (0, 1)]
    check(
        ("Attention", [X, weights, bias, ints([5, 2])], [F], heads),
        ("Attention", [X, weights, bias, ints([5, 3, 2, 0]), None, noise(1, 2, 5, 5)], [F], heads | {"scale": 0.1}),
        ("Attention", [X, weights, bias, mask, np.stack(past)], [F, F], heads | {"unidirectional": 1}),
        ("Attention", [X, weights, bias, ints(noise(2, 5, 5) > 0)], [F], heads | {"qkv_hidden_sizes": [40, 40, 16]}),
        (
            "MultiHeadAttention",
            [X, Y, -Y, bias, mask, noise(2, 1, 5, 8), *past],
            [F, F, F],
            heads | {"unidirectional": 1},
        ),
        ("MultiHeadAttention", [X, *past, None, ints([3, 1])], [F], heads),
    )


@pytest.mark.parametrize(
    ("new", "held", "last", "options"),
    [
        (5, 0, [4, 4], {"do_rotary": 1}),
        (1, 6, [6, 3], {"do_rotary": 1, "rotary_interleaved": 1}),
        (3, 6, [8], {"local_window_size": 4}),
    ],
)
def test_group_query_attention(new, held, last, options):
    batch, heads = len(last), {"num_heads": 4, "kv_num_heads": 2}
    parts = [noise(batch, new, width, seed=seed) for seed, width in enumerate((64, 32, 32))]
    rest = [noise(batch, 2, held, 16), noise(batch, 2, held, 16, seed=1), ints(last), ints(held + new), COS, SIN]
    check(
        ("GroupQueryAttention", [*parts, *rest], [F, F, F], heads | options),
        ("GroupQueryAttention", [np.concatenate(parts, 2), None, None, *rest], [F, F, F], heads | options),
    )
