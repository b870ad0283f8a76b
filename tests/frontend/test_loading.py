import io

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError

import regblock
from regblock.frontend.loading import Model
from regblock.frontend.parsing import parse
from tests.support.graphs import noise
from tests.support.models import model

SCALE = model("(float[n,300] x) => (float[n,300] y) { y = Mul(x, w) }", w=noise(300))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SCALE[: len(SCALE) // 2], "damaged, cut short"),
        (b"", "empty"),
        (b"<html>Not found</html>", "not an ONNX file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (model("(float[2] x) => (float[2] y) { a = Blend(x) y = com.example.Stir(a) }"), "Blend, com.example.Stir"),
        (model("(float[2] x) => (float[2] y) { y = Add(x, missing) }"), "nothing defines the value 'missing'"),
        (model("(float[2] x) => (float[2] y) { y = Add(x, w) }", w=noise(3)), "extents 2 and 3 can't be broadcast"),
        (model("(float[2] x) => (float[2] y) { y = Add(x, w) }", w=[1, 2]), "different types: float32 and int64"),
        (model("(string[2] x) => (string[2] y) { y = Identity(x) }"), "string are not supported"),
        (model("(float[2] x) => (float[2] y) { y = Relu(x) }", opset=99), "opset 99"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_model_that_cannot_run_is_refused_with_its_cause(content, message):
    with pytest.raises(regblock.ModelError, match=message):
        regblock.InferenceSession(content)


def test_large_weights_are_read_apart_from_the_message():
    weights = {"a": noise(200, 100), "b": noise(3), "c": np.arange(9000), "d": noise(40000).astype(np.float16)}
    original = onnx.load_from_string(model("() => (float[3] y) { y = Identity(b) }", **weights))
    weights["listed"] = noise(20000)
    original.graph.initializer.append(onnx.helper.make_tensor("listed", 1, [20000], weights["listed"]))
    read = Model.read(original.SerializeToString())
    assert len(read.held) == 3 and read.proto.ByteSize() < weights["listed"].nbytes + 1000
    for tensor, whole in zip(read.proto.graph.initializer, read.whole_proto().graph.initializer, strict=True):
        np.testing.assert_array_equal(read.array(tensor), weights[tensor.name], strict=True)
        np.testing.assert_array_equal(onnx.numpy_helper.to_array(whole), weights[tensor.name], strict=True)


def test_a_large_model_is_damaged_exactly_when_protobuf_says_so():
    content = model("(float[20000] x) => (float[20000] y) { y = Mul(x, w) }", w=noise(20000))
    places = [*range(100), *range(len(content) - 100, len(content))]
    changed = [content[:at] + bytes([content[at] ^ bits]) + content[at + 1 :] for at in places for bits in (1, 2, 128)]
    for each in (*changed, *(content[:at] for at in places)):
        try:
            expected = onnx.ModelProto.FromString(each)
        except DecodeError:
            with pytest.raises(regblock.ModelError, match="damaged"):
                Model.read(each)
            continue
        proto, held = parse(io.BytesIO(each))
        for tensor in proto.graph.initializer if held else ():
            tensor.raw_data = held[tensor.external_data.pop().value]
        assert proto == expected


@pytest.fixture
def external(tmp_path):
    (tmp_path / "model").mkdir()
    path = tmp_path / "model" / "model.onnx"
    onnx.save(onnx.load_from_string(SCALE), path, save_as_external_data=True, location="data", size_threshold=0)
    return path


def weights_of(path):
    return regblock.InferenceSession(path).run(None, {"x": np.ones((1, 300), np.float32)})[0][0]


def test_changed_external_data_is_noticed(external):
    assert np.array_equal(weights_of(external), noise(300))
    external.with_name("data").write_bytes((-noise(300)).astype("<f4").tobytes())
    assert np.array_equal(weights_of(external), -noise(300))
    external.with_name("data").write_bytes(bytes(8))
    with pytest.raises(regblock.ModelError, match="cut short"):
        weights_of(external)


def test_external_data_stays_in_its_folder_but_hub_caches_work(external, tmp_path):
    (tmp_path / "blobs").mkdir()
    for file in (external.with_name("data"), external):
        file.symlink_to(file.rename(tmp_path / "blobs" / f"hash-of-{file.name}"))
        if file != external:
            with pytest.raises(regblock.ModelError, match="outside its folder"):
                weights_of(external)
    assert np.array_equal(weights_of(external), noise(300))


@pytest.mark.parametrize("location", ["../secret", "inner/../../secret", "{folder}/secret"])
def test_external_data_cannot_be_named_outside_the_folder(external, tmp_path, location):
    external.with_name("data").rename(tmp_path / "secret")
    external.with_name("inner").mkdir()
    proto = onnx.load(external, load_external_data=False)
    (entry,) = (each for each in proto.graph.initializer[0].external_data if each.key == "location")
    entry.value = location.format(folder=tmp_path)
    external.write_bytes(proto.SerializeToString())
    with pytest.raises(regblock.ModelError, match="outside its folder"):
        weights_of(external)
