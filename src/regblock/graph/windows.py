"""Convolution and pooling. Their images are channels-last, (batch, *spatial, channels); a transposed view is free."""

from dataclasses import dataclass

from regblock.dtypes import DType
from regblock.graph import build
from regblock.graph.core import Composite, Tensor, make
from regblock.graph.movement import View
from regblock.shapes import extents
from regblock.shapes.polynomial import Extent, Shape


def channels_last(x: Tensor) -> Tensor:
    return build.move_axis(x, 1, -1)


def channels_first(x: Tensor) -> Tensor:
    return build.move_axis(x, -1, 1)


def reach(taps: Extent, dilation: int) -> Extent:
    """How many pixels a window spans."""
    return (taps - 1) * dilation + 1


@dataclass(frozen=True)
class Window:
    """Along each spatial axis, tap `t` of output `o` is the pixel `o * stride + t * dilation - before`.

    Whatever lies outside the image is padding, so `output` implies the amount after it. A negative `before` crops.
    """

    kernel: Shape
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    output: Shape

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @property
    def taps(self) -> Extent:
        return extents.product(self.kernel)

    def after(self, image: Shape) -> Shape:
        """The padding that the last window reads past an image of these spatial extents."""
        axes = zip(image, self.kernel, self.strides, self.dilations, self.before, self.output, strict=True)
        return tuple(
            extents.maximum((output - 1) * stride + reach(taps, dilation) - before - size, 0)
            for size, taps, stride, dilation, before, output in axes
        )

    def patches(self, x: Tensor, padding: build.Operand) -> Tensor:
        """Every window of an image, as a view of shape (batch, *output, *kernel, channels)."""
        before = tuple(extents.maximum(amount, 0) for amount in self.before)
        padded = build.pad(x, (0, *before, 0), (0, *self.after(x.shape[1:-1]), 0), padding)
        origin = (0,) * x.rank
        steps = (
            build.with_extent(origin, 0, 1),
            *(build.with_extent(origin, axis, stride) for axis, stride in enumerate(self.strides, 1)),
            *(build.with_extent(origin, axis, dilation) for axis, dilation in enumerate(self.dilations, 1)),
            build.with_extent(origin, x.rank - 1, 1),
        )
        start = (0, *(padded - wanted for padded, wanted in zip(before, self.before, strict=True)), 0)
        return make(View((x.shape[0], *self.output, *self.kernel, x.shape[-1]), start, steps), padded)


@dataclass(frozen=True)
class Convolution(Composite):
    """Of an image and weights of shape (*kernel, channels per group, filters), with zeros as padding."""

    window: Window
    groups: int = 1

    def result(self, *inputs: Tensor) -> tuple[Shape, DType]:
        x, weights = inputs
        return (x.shape[0], *self.window.output, weights.shape[-1]), x.dtype

    def matrices(self, weights: Tensor) -> Tensor:
        """The weights as the right operands of one product for each group: (groups, taps * channels, filters)."""
        depth, filters = self.window.taps * weights.shape[-2], extents.floor_divide(weights.shape[-1], self.groups)
        return build.move_axis(build.reshape(weights, (depth, self.groups, filters)), 1, 0)

    def of_patches(self, patches: Tensor, weights: Tensor) -> Tensor:
        """The result, given the image's windows as `Window.patches` lays them out."""
        shape, right = self.result(patches, weights)[0], self.matrices(weights)
        pixels = extents.product(shape[:-1])
        grouped = build.reshape(patches, (pixels, self.window.taps, self.groups, weights.shape[-2]))
        left = build.reshape(build.move_axis(grouped, 2, 0), (self.groups, pixels, right.shape[1]))
        return build.reshape(build.move_axis(build.matmul(left, right), 0, 1), shape)

    def expand(self, *inputs: Tensor) -> Tensor:
        x, weights = inputs
        return self.of_patches(self.window.patches(x, 0), weights)


@dataclass(frozen=True)
class Pool(Composite):
    """The "maximum" or the sum ("add") of each window of an image. Padding takes no part."""

    function: str
    window: Window

    def result(self, *inputs: Tensor) -> tuple[Shape, DType]:
        (x,) = inputs
        return (x.shape[0], *self.window.output, x.shape[-1]), x.dtype

    def expand(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        patches = self.window.patches(x, x.dtype.limits[0] if self.function == "maximum" else 0)
        reduced = build.reduce_axes(self.function, patches, range(x.rank - 1, patches.rank - 1))
        return build.reshape(reduced, self.result(x)[0])
