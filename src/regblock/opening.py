"""Opens a model, and settles where it will run."""

import os
from dataclasses import replace

from regblock.diagnosis.first_use import verified
from regblock.options import SessionOptions
from regblock.runtime.device import Device, choose_device
from regblock.source import Source


def open_model(model: str | os.PathLike[str] | bytes, options: SessionOptions) -> tuple[Source, Device]:
    """A built folder offers only the targets that it holds, and needs no compiler."""
    settings, source = options.settings, Source(model)
    if source.built is not None:
        return source, source.built.choose_device(options.target)
    return source, replace(verified(choose_device(options.target), options.target), settings=settings)
