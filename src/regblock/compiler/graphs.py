"""The whole way from a graph to a library."""

from functools import partial

from regblock.compiler.namespaces import in_namespace
from regblock.dtypes import DType, NarrowTypes
from regblock.graph.control import at_every_depth
from regblock.graph.core import Graph
from regblock.graph.sources import Input
from regblock.lang.machine import Caches
from regblock.lower.library import Generated, generate
from regblock.lower.plan import Plan
from regblock.lower.planner import is_claimed
from regblock.offload.placement import place
from regblock.passes.padding import zero_padded_outputs
from regblock.passes.pipeline import optimise
from regblock.progress import stage
from regblock.runtime import nnpa
from regblock.runtime.device import Device
from regblock.runtime.program import EntryPoint, Port
from regblock.runtime.store import Compiled
from regblock.targets.target import Target, make_target
from regblock.toolchain import clang, linker
from regblock.variants import EXACT, Settings


def target_of(device: Device) -> Target:
    return make_target(device.target, device.caches and Caches(*device.caches), device.cpu, device.tuning)


def generate_code(graph: Graph, target: Target, optimistic: bool = True, settings: Settings = EXACT) -> Generated:
    with stage("Generating kernels"):
        if settings.padded_outputs == "zero":
            graph = zero_padded_outputs(graph)
        types = NarrowTypes(tuple(target.narrow_tiles()), target.lanes(DType.float32).converts_float16)
        skips_zeros = target.sparse_percentage > 0
        accelerator, quantises = settings.accelerator, settings.precision == "int8"
        offload = partial(place, accelerator, quantises, optimistic) if accelerator else None
        optimised = at_every_depth(
            lambda each: optimise(each, optimistic, partial(is_claimed, target), settings, types, skips_zeros, offload),
            graph,
        )
        return generate(optimised, target, is_accelerated=offload is not None)


def compile_graph(graph: Graph, device: Device, optimistic: bool = True) -> Compiled:
    target = target_of(device)
    generated = generate_code(graph, target, optimistic, device.settings)
    with stage(f"Compiling for {device.target}"):
        objects = clang.objects(
            in_namespace(generated.units, device.namespace), device.architecture, (*target.flags, *device.flags)
        )
        objects += nnpa.support_objects(device.architecture) if device.settings.accelerator else []
        library = linker.link(objects, device.architecture)
    entries = {
        name: EntryPoint(library, f"{device.namespace}regblock_{name}", *_ports(plan), generated.messages[name])
        for name, plan in generated.plans.items()
    }
    return Compiled(entries, {name: generated.constants(name) for name in entries}, objects)


def _ports(plan: Plan) -> tuple[list[Port], list[Port]]:
    sources = [tensor.operation for tensor in plan.inputs if isinstance(tensor.operation, Input)]
    inputs = [Port(source.name, source.dtype, len(source.shape), source.strided) for source in sources]
    return inputs, [Port("", output.buffer.dtype, len(output.shape)) for output in plan.outputs if output.buffer]
