"""Runs ONNX models, with ONNX Runtime's calling convention."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from regblock.dtypes import Array
from regblock.errors import InputError
from regblock.executable import Executable
from regblock.feeds import checked_feed
from regblock.runtime.device import choose_device
from regblock.runtime.native import checked_threads
from regblock.runtime.program import Status
from regblock.source import Argument, Source


@dataclass(slots=True)
class SessionOptions:
    """`intra_op_num_threads` is 0 for the process's default. `target` is "native" for the best that can run here."""

    intra_op_num_threads: int = 0
    target: str = "native"


@dataclass(frozen=True)
class NodeArg:
    """An input or an output, as ONNX Runtime describes it."""

    name: str
    type: str
    shape: list[int | str | None]


def _described(arguments: Sequence[Argument]) -> list[NodeArg]:
    names: dict[str | None, str] = {"float32": "float", "float64": "double"}
    return [
        NodeArg(each.name, f"tensor({names.get(each.dtype, each.dtype)})", list(each.shape or ())) for each in arguments
    ]


class InferenceSession:
    """A compiled model. One compilation serves every shape, and one session serves many threads."""

    def __init__(
        self, path_or_bytes: str | os.PathLike[str] | bytes, sess_options: SessionOptions | None = None
    ) -> None:
        options = sess_options or SessionOptions()
        device, threads = choose_device(options.target), checked_threads(options.intra_op_num_threads)
        self._source = Source(path_or_bytes)
        self._executable = Executable(self._source, device, threads)
        self._positions = {output.name: position for position, output in enumerate(self._source.outputs)}
        self._usual = self._executable.usual

    def get_inputs(self) -> list[NodeArg]:
        return _described(self._source.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return _described(self._source.outputs)

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Array]:
        """The named outputs, or all of them for None."""
        outputs = self._usual and self._usual.call_feed(input_feed)
        if type(outputs) is not list:
            if self._usual and outputs and outputs[0] != Status.NEEDS_GENERAL_CODE:
                self._usual.outputs_of(outputs)
            outputs = self._executable.run(checked_feed(input_feed, self._source.inputs, self._source.overridable))
        if not output_names:
            return outputs
        try:
            return [outputs[self._positions[name]] for name in output_names]
        except KeyError as error:
            known = ", ".join(map(repr, self._positions))
            raise InputError(f"the model has no output named {error}; its outputs are {known}") from None
