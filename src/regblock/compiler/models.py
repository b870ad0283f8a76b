"""Compiles ONNX models."""

from collections.abc import Mapping, Sequence

from regblock.compiler.graphs import compile_graph
from regblock.errors import InputError
from regblock.frontend.importer import import_model
from regblock.frontend.loading import Model
from regblock.graph.sources import given_extent
from regblock.progress import stage
from regblock.runtime.device import Device
from regblock.runtime.store import Compiled
from regblock.shapes.extents import substitute
from regblock.variants import Variant


def compile_model(model: Model, variant: Variant, device: Device, shapes: Mapping[str, Sequence[int]]) -> Compiled:
    """`shapes` are those of the request that asked for this variant, if any. One that is invalid costs no compiling."""
    with stage("Reading the model"):
        graph = import_model(model, variant)
    given = {given_extent(name, axis): extent for name, shape in shapes.items() for axis, extent in enumerate(shape)}
    for guard in graph.guards if given and not variant.optimistic else ():
        if guard.after:
            break
        if guard.message is not None and substitute(guard.condition, given) == 0:
            raise InputError(
                f"{guard.origin}: {guard.message.format(*(substitute(each, given) for each in guard.values))}"
            )
    return compile_graph(graph, device, variant.optimistic)
