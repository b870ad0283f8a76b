"""What the export scripts share: PyTorch's two exporters, and the folders that benchmarks/models.py reads."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import torch

Feed = dict[str, np.ndarray]
Cases = dict[str, Feed]


class Wrapped(torch.nn.Module):
    """`function(module, *tensors)` as a module."""

    def __init__(self, module: torch.nn.Module, function: Callable) -> None:
        super().__init__()
        self.module, self.function = module, function

    def forward(self, *tensors: torch.Tensor):
        return self.function(self.module, *tensors)


def export(module: torch.nn.Module, path: Path, traced: bool, feed: Feed, axes: list[dict[int, str]]) -> None:
    """`axes` names the dynamic axes of each input."""
    if traced:
        settings = {"dynamic_axes": dict(zip(feed, axes, strict=True)), "opset_version": 17}
    else:
        dynamic = tuple(dict.fromkeys(each, torch.export.Dim.DYNAMIC) for each in axes)
        settings = {"dynamic_shapes": (dynamic,), "external_data": False, "verbose": False}
    tensors = tuple(map(torch.from_numpy, feed.values()))
    with torch.no_grad():
        torch.onnx.export(module.eval(), tensors, path, input_names=list(feed), dynamo=not traced, **settings)


def write_folders(models: Mapping[str, Callable[[Path], Cases]], folder: str, *names: str) -> None:
    """Each of `models` writes the file that it is given, and returns inputs for it. Without `names`, all do."""
    for name in names or models:
        (home := Path(folder, name)).mkdir(parents=True, exist_ok=True)
        for case, feed in models[name](home / "model.onnx").items():
            np.savez(home / f"{case}.npz", **feed)
        print("wrote", home, flush=True)
