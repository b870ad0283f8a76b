"""How far a lower precision moves a model's outputs from those at `exact`."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from regblock.accuracy import relative_error
from regblock.dtypes import Array, DType
from regblock.executable import Executable
from regblock.progress import stage
from regblock.runtime.device import Device
from regblock.source import Source


@dataclass(frozen=True)
class Drift:
    """`error` is relative to the exact output's largest magnitude. Both figures are None if the shapes differ, or if
    either side has an infinity or a NaN that the other lacks. `cosine` is also None for an output of zeros."""

    output: str
    error: float | None
    cosine: float | None

    def __str__(self) -> str:
        if self.error is None:
            return f"{self.output}: its shape changes, or where it is finite"
        similarity = "" if self.cosine is None else f", cosine similarity {self.cosine:.6f}"
        return f"{self.output}: largest error {self.error:.1e} of its largest magnitude{similarity}"


def drift(name: str, actual: Array, exact: Array) -> Drift:
    if (error := relative_error(actual, exact)) == np.inf:
        return Drift(name, None, None)
    ours, theirs = (each[np.isfinite(exact)].astype(np.float64) for each in (actual, exact))
    lengths = np.linalg.norm(ours) * np.linalg.norm(theirs)
    return Drift(name, error, float(ours @ theirs / lengths) if lengths else None)


def against_exact(source: Source, lowered: Device, exact: Device, feed: Mapping[str, Array]) -> list[Drift]:
    """For each output that is a numeric tensor."""
    with stage("Running at both precisions"):
        results = [Executable(source, device, 0).run(feed) for device in (lowered, exact)]
    return [
        drift(output.name, actual, due)
        for output, actual, due in zip(source.outputs, *results, strict=True)
        if isinstance(due, np.ndarray) and due.dtype.name in DType.__members__
    ]
