"""Windows that keep channels apart: depthwise convolution and pooling. Padding takes no part.

Vectors run along the channels. A few neighbouring outputs are accumulated in registers, so that each pixel and each
weight is loaded once for all of them.
"""

from contextlib import nullcontext
from dataclasses import dataclass

from regblock.kernels import elementwise
from regblock.kernels.microkernel import finish_sums
from regblock.kernels.operands import Sink, Strided
from regblock.kernels.partition import even_part, positions, share, size_of, task_count
from regblock.kernels.windows import Axis
from regblock.lang import (
    Index,
    Literal,
    Pointer,
    Running,
    Span,
    Value,
    Variable,
    ceiling_divide,
    convert,
    dynamic,
    kernel,
    loop,
    machine,
    maximum,
    minimum,
    multiply_add,
    otherwise,
    parallel,
    shared_kernel,
    splat,
    strips,
    tally,
    when,
)
from regblock.trees import Static

_LIVE_VECTORS = 14
_MOST_OUTPUTS = 8
_CHANNEL_BLOCK = 256


@dataclass(frozen=True)
class _Block(Static):
    """`outputs` pixels along the last axis, which take `taps` of its taps at a time."""

    function: str
    outputs: int
    taps: int
    stride: int
    dilation: int


@kernel
def depthwise(
    function: str,
    shape: tuple[Index, Index],
    axes: tuple[Axis, ...],
    image: Strided,
    weights: Strided | None,
    sink: Sink,
) -> None:
    """The "add" or "maximum" of each window, times its `weights`, which span (*taps, channel), if there are any.

    `shape` is (batch, channels). `image` and `sink` span (batch, *spatial, channel).
    """
    (batch, channels), (*outer, last) = shape, axes
    taps = even_part(last.taps, _LIVE_VECTORS // 2) if isinstance(last.taps, int) else 1
    most = min(_LIVE_VECTORS - taps, _MOST_OUTPUTS)
    outputs = even_part(last.outputs, most) if isinstance(last.outputs, int) else most
    block = _Block(function, outputs, taps, last.stride, last.dilation)
    blocks = (batch, *(axis.outputs for axis in outer), ceiling_divide(last.outputs, outputs))
    tasks = task_count(
        size_of(blocks) * outputs * channels * size_of([axis.taps for axis in axes]) // 2, size_of(blocks)
    )
    scratch = outputs * _CHANNEL_BLOCK * (weights or image).pointer.dtype.arithmetic.size
    parallel(tasks, scratch, _slide, tasks, block, blocks, channels, axes, image, weights, sink)


def _slide(
    task: Value,
    scratch: Pointer,
    tasks: Index,
    block: _Block,
    blocks: tuple[Index, ...],
    channels: Index,
    axes: tuple[Axis, ...],
    image: Strided,
    weights: Strided | None,
    sink: Sink,
) -> None:
    *outer, last = axes
    sums = scratch.cast((weights or image).pointer.dtype.arithmetic)
    steps = [stride * axis.dilation for stride, axis in zip(image.strides[1:], outer, strict=False)]
    with positions(blocks, *share(task, tasks, size_of(blocks))) as (batch, *line, number):
        output = number * block.outputs
        start = last.pixel(output)
        inside = [axis.taps_inside(place) for axis, place in zip(outer, line, strict=True)]
        corner = [axis.pixel(place, tap) for axis, place, (tap, _) in zip(outer, line, inside, strict=True)]
        counts = tuple(dynamic(count) for _, count in inside)
        with loop(0, channels, _CHANNEL_BLOCK) as channel:
            count = minimum(channels - channel, _CHANNEL_BLOCK)
            pointer = image.at((batch, *corner, start, 0), 0).pointer + channel
            pixels = Strided(pointer, (*map(dynamic, (*steps, image.strides[-2])), 1))
            factors = weights and Strided(
                weights.at((*(tap for tap, _ in inside), 0, 0), 0).pointer + channel,
                (*map(dynamic, weights.strides[:-1]), 1),
            )
            columns = dynamic(-start), dynamic(last.size - start)
            _accumulate(block, (*counts, last.taps), columns, count, pixels, factors, sums)
            finished = minimum(last.outputs - output, block.outputs)
            finish_sums(finished, count, Strided(sums, (count, 1)), sink.at((batch, *line, output, channel), 2))


@shared_kernel
def _accumulate(
    block: _Block,
    taps: tuple[Index, ...],
    columns: tuple[Index, Index],
    channels: Index,
    pixels: Strided,
    weights: Strided | None,
    sums: Pointer,
) -> None:
    """`pixels` spans (*outer taps, column, channel). Of its columns, only those in the range `columns` exist."""
    *outer_taps, last_taps = taps
    dtype, (low, high) = sums.dtype, columns
    lanes = machine().short_lanes(dtype)
    tally.multiply_adds(*taps, block.outputs, channels)

    def include(
        totals: list[Variable[Value]], place: tuple[Index, ...], channel: Value, count: int, edge: bool
    ) -> None:
        """Take in `count` taps of the last axis, from the tap `place`."""
        *outer, tap = place
        factors = [weights[(*outer, tap + offset, channel)] for offset in range(count)] if weights else []
        readers: dict[int, list[tuple[Variable[Value], int]]] = {}
        for output, total in enumerate(totals):
            for offset in range(count):
                readers.setdefault(output * block.stride + offset * block.dilation, []).append((total, offset))
        for distance in sorted(readers):
            column = tap * block.dilation + distance
            with when((column >= low) & (column < high)) if edge else nullcontext():
                value = convert(pixels[(*outer, column, channel)], dtype)
                for total, offset in readers[distance]:
                    if weights:
                        total.set(multiply_add(value, factors[offset], total.get()))
                    else:
                        total.set(elementwise.apply(block.function, dtype, [total.get(), value]))

    def reached(end: Index) -> tuple[Index, Index]:
        """The taps below `end` that meet a column, in whole steps. A window may be far wider than the image."""
        skipped = maximum(low - (block.outputs - 1) * block.stride, 0) // (block.dilation * block.taps)
        return skipped * block.taps, minimum(end, high // block.dilation + 1)

    def sweep(edge: bool) -> None:
        with strips(channels, lanes) as channel:
            start = splat(Literal(Running.identity(block.function, dtype), dtype), Span(lanes))
            totals = [Variable(start) for _ in range(block.outputs)]
            with positions(outer_taps, 0, size_of(outer_taps)) as outer:
                whole_steps = last_taps // block.taps * block.taps
                with loop(*(reached(whole_steps) if edge else (0, whole_steps)), block.taps) as tap:
                    include(totals, (*outer, tap), channel, block.taps, edge)
                if isinstance(last_taps, int) and last_taps % block.taps:
                    include(totals, (*outer, whole_steps), channel, last_taps % block.taps, edge)
            for output, total in enumerate(totals):
                sums[channel + output * channels] = total.get()

    with when((low <= 0) & ((block.outputs - 1) * block.stride + (last_taps - 1) * block.dilation < high)):
        sweep(False)
    with otherwise():
        sweep(True)
