"""Where a model comes from, and what can be known of it without compiling it."""

from __future__ import annotations

import hashlib
import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from regblock.errors import InputError, ModelError
from regblock.external import external_file
from regblock.runtime.built import BuiltFolder
from regblock.toolchain import cache
from regblock.toolchain.identity import compiler_identity

if TYPE_CHECKING:
    from regblock.frontend.loading import Model

_HUB = "hf:"


class Argument(NamedTuple):
    """An input or an output. `shape` holds numbers, names and None, and is itself None if the rank is unknown."""

    name: str
    dtype: str | None
    shape: list[int | str | None] | None


def _download(name: str) -> Path:
    parts = name.removeprefix(_HUB).split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise ModelError(f"{name!r} is not of the form hf:OWNER/REPO/PATH")
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise ModelError("hf: names need the huggingface_hub package: pip install huggingface_hub") from None
    try:
        return Path(hf_hub_download("/".join(parts[:2]), parts[2]))
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        raise ModelError(f"can't download {name}: {str(error).strip().splitlines()[0]}") from error


class Source:
    """A model's path, hf: name or bytes, or a built folder. `onnx` is imported only if the cache falls short."""

    def __init__(self, model: str | os.PathLike[str] | bytes) -> None:
        if not isinstance(model, str | os.PathLike | bytes):
            raise InputError(f"a model is a path, an hf: name or bytes, not {type(model).__name__}")
        self.name = "the model" if isinstance(model, bytes) else os.fspath(model)
        is_remote = isinstance(model, str) and model.startswith(_HUB)
        self.content = (
            model if isinstance(model, bytes) else _download(self.name) if is_remote else Path(model).absolute()
        )
        path = self.content if isinstance(self.content, Path) else None
        self.built = BuiltFolder(path) if path and os.path.isdir(path) else None
        digest = str(self.built.manifest["crc32"]) if self.built else self._digest(self.content)
        interface = self.built.interface if self.built else self._interface(digest)
        self.external: list[str] = interface["external"]
        self.inputs, self.overridable, self.outputs = (
            [Argument(**each) for each in interface[kind]] for kind in ("inputs", "overridable", "outputs")
        )
        self.metadata: dict[str, Any] = interface["metadata"]
        for location in self.external if is_remote else ():
            _download(f"{self.name.rpartition('/')[0]}/{location}")
        self.identity = (digest, *(self._digest(external_file(path, location)) for location in self.external))

    def _interface(self, digest: str) -> dict[str, Any]:
        name = cache.key(compiler_identity(), digest)
        interface: dict[str, Any] | None = cache.read_record("interfaces", name)
        if interface is None:
            from regblock.frontend.coverage import refuse_unsupported

            refuse_unsupported(self.model)
            cache.write_record("interfaces", name, interface := self.model.interface())
        return interface

    def _digest(self, content: Path | bytes) -> str:
        if isinstance(content, bytes):
            return hashlib.sha256(content).hexdigest()
        try:
            return cache.file_digest(content)
        except OSError as error:
            raise ModelError(f"can't read {error.filename}: {error.strerror}") from error

    @cached_property
    def model(self) -> Model:
        if self.built:
            raise ModelError(f"{self.name} is a built folder, which holds code but no graph; give the .onnx file")
        from regblock.frontend.loading import Model

        return Model.read(self.content)

    def forget_model(self) -> None:
        """Free the parsed file, which holds a copy of every weight."""
        self.__dict__.pop("model", None)
