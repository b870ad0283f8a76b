"""A model's files by value, so that a pickled session works on a machine that shares no disk with this one."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from regblock.errors import ModelError
from regblock.runtime.manifest import FILES, read_manifest
from regblock.source import Source


class Parcel(NamedTuple):
    """`files` are by their paths within a folder, and `main` is the model among them: "." for a built folder."""

    main: str
    files: dict[str, bytes]

    @staticmethod
    def of(source: Source) -> "Parcel":
        if isinstance(source.content, bytes):
            return Parcel("model.onnx", {"model.onnx": source.content})
        folder, main = (source.content, ".") if source.built else (source.content.parent, source.content.name)
        names = FILES if source.built else (main, *source.external)
        try:
            files = {name: (folder / name).read_bytes() for name in names}
        except OSError as error:
            raise ModelError(f"pickling a session reads {error.filename} again: {error.strerror}") from error
        if source.built:
            is_same = read_manifest(folder) == source.built.manifest
        else:
            is_same = tuple(hashlib.sha256(files[name]).hexdigest() for name in names) == source.identity
        if not is_same:
            raise ModelError(f"{source.name} has changed since the session was made, so the session can't be pickled")
        return Parcel(main, files)

    def unpacked(self) -> tuple[Path | bytes, object]:
        """The model, and an object that keeps its files for as long as it lives."""
        if len(self.files) == 1:
            return self.files[self.main], None
        import tempfile

        folder = tempfile.TemporaryDirectory(prefix="regblock-")
        for name, content in self.files.items():
            (path := Path(folder.name, name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        return Path(folder.name, self.main), folder
