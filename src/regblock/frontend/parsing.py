"""Parses a model's file so that each large weight is copied once.

Given the whole file, protobuf copies every weight into its message, and again to hand it out. Here the file is followed
only as far as the `raw_data` of large initializers. Everything else, and so all that is malformed, goes to protobuf.
"""

import io
from collections.abc import Iterator
from typing import Any, BinaryIO

import onnx
from google.protobuf.message import DecodeError

HELD = "regblock.held"  # the key in a tensor's `external_data` under which its `raw_data` was set aside
_SMALLEST = 2**16  # bytes
_VARINT, _SIZED = 0, 2  # wire types


def _varint(stream: BinaryIO) -> int:
    number = 0
    for shift in range(0, 64, 7):
        for byte in stream.read(1):
            number |= (byte & 0x7F) << shift
            if byte < 0x80:
                return number
    raise DecodeError("a number has no end")


def _merge(message: Any, stream: BinaryIO, length: int, but: str, smallest: int = _SMALLEST) -> Iterator[int]:
    """Merges `length` bytes, except large values of one field. It gives the size of each, which the caller reads."""
    end, wanted = stream.tell() + length, message.DESCRIPTOR.fields_by_name[but].number << 3 | _SIZED
    while (start := stream.tell()) < end:
        tag = _varint(stream)
        number = _varint(stream) if tag & 7 in (_VARINT, _SIZED) else end
        stop = stream.tell() + (0 if tag & 7 == _VARINT else number)
        if tag == wanted and number >= smallest and stop <= end:
            yield number
        else:
            stream.seek(start)
            message.MergeFromString(stream.read(min(stop, end) - start))


def parse(stream: BinaryIO) -> tuple[onnx.ModelProto, dict[str, bytes]]:
    """The model, and the data that was set aside, by the tensors' values for `HELD`. Raises DecodeError."""
    proto, held, length = onnx.ModelProto(), dict[str, bytes](), stream.seek(0, io.SEEK_END)
    stream.seek(0)
    for graph_length in _merge(proto, stream, length, "graph"):
        for tensor_length in _merge(proto.graph, stream, graph_length, "initializer"):
            tensor, key = proto.graph.initializer.add(), str(len(held))
            for data_length in _merge(tensor, stream, tensor_length, "raw_data", smallest=0):
                held[key] = stream.read(data_length)
                tensor.external_data.add(key=HELD, value=key)
    return proto, held
