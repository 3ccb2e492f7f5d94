"""How a layer's result is cut into tiles."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from relayq.graph.layer import Layer
from relayq.graph.node import Shape
from relayq.graph.sizes import bounds, ceil_div, is_open, typical
from relayq.graph.view import View
from relayq.kernels.builder import Builder, index, is_fixed, minimum, unravel
from relayq.kernels.cpu.finisher import Block
from relayq.kernels.tir import Expr

# The chunk that holds all the tiles of a sample.
WHOLE = 1 << 20


def on_pixels(layer: Layer, pixels: Shape) -> Layer:
    """The layer with other axes before the channels. Only its program's operands and its output follow."""
    moved = layer.with_views(lambda view: view.reshape((*pixels, view.shape[-1])))
    assert moved
    return moved


def merged_pixels(layers: Sequence[Layer], others: Sequence[View] = ()) -> Shape:
    """The fewest axes, at least two, on which the pixels of all these layers and views can be laid out."""
    views = [view for layer in layers for view in (layer.output, *(x.view for x in layer.operands))]
    shape: list[int] = []
    previous = 0
    for axis, extent in enumerate(layers[0].shape[:-1]):
        if extent > 1:
            if shape and all(
                view.strides[previous] == view.strides[axis] * extent for view in (*views, *others)
            ):
                shape[-1] *= extent
            else:
                shape.append(extent)
            previous = axis
    return (1, 1, *shape)[-max(len(shape), 2) :]


def window_corners(layer: Layer) -> View:
    """For each result of a conv or pool, where its window starts in the data."""
    assert layer.core and not layer.core.window.padded, "CPU kernels need their data bordered"
    data = layer.arguments[0].view
    steps = (1, *layer.core.window.strides, 1)
    return data.slice([0] * len(steps), (*layer.shape[:-1], data.shape[-1]), steps)


def tap_strides(layer: Layer) -> Shape:
    """The distance in the data between neighbouring taps, along each spatial axis."""
    assert layer.core
    strides = layer.arguments[0].view.strides[1:-1]
    return tuple(stride * gap for stride, gap in zip(strides, layer.core.window.dilation, strict=True))


@dataclass(frozen=True)
class Blocks:
    """Each of `groups` runs of `channels` channels, cut into blocks of `vectors` vectors and one shorter."""

    channels: int
    vectors: int
    lanes: int
    groups: int = 1

    @property
    def size(self) -> int:
        return self.vectors * self.lanes

    @property
    def count(self) -> int:
        return self.groups * ceil_div(self.channels, self.size)

    def _block(self, group: Expr, number: Expr, size: int) -> Block:
        widths = tuple(min(self.lanes, size - start) for start in range(0, size, self.lanes))
        return Block(group * self.channels + number * self.size, widths, group, number * self.vectors)

    def each(self, k: Builder) -> Iterator[Block]:
        """Loop over the blocks of a single group."""
        full, rest = self.channels // self.size, self.channels % self.size
        for number in k.serial(full, "block"):
            yield self._block(0, number, self.size)
        if not is_fixed(rest) or rest:
            with k.scope():
                yield from self._rest(k, 0, full, rest)

    def select(self, k: Builder, flat: Expr) -> Iterator[Block]:
        """Branch to the code for block number `flat`."""
        full, rest = divmod(self.channels, self.size)
        group, number = unravel(flat, (self.groups, ceil_div(self.channels, self.size)))
        if full:
            with k.when(index(number) < full if rest else True):
                yield self._block(group, number, self.size)
        if rest:
            with k.when(index(number) >= full if full else True):
                yield from self._rest(k, group, full, rest)

    def _rest(self, k: Builder, group: Expr, full: Expr, rest: Expr) -> Iterator[Block]:
        """What follows the `full` blocks: one shorter, or single vectors if its length is open."""
        if is_fixed(rest):
            yield self._block(group, full, rest)
            return
        for i in k.serial((rest + (self.lanes - 1)) // self.lanes, "vector"):
            vector, is_whole = full * self.vectors + i, is_open(rest) and rest % self.lanes == 0
            width = self.lanes if is_whole else k.let(minimum(self.lanes, rest - i * self.lanes), "width")
            yield Block(group * self.channels + vector * self.lanes, (width,), group, vector)


@dataclass(frozen=True)
class Tiling:
    """Tiles of `rows` by `columns` over the last two axes of `pixels`.

    The last tile of a fixed axis steps back to overlap its neighbour, so that all tiles run the same code.
    An open axis may be shorter than a tile, so there the last is cut short: see `extent`.
    """

    pixels: Shape
    rows: int
    columns: int

    @property
    def grid(self) -> Shape:
        *outer, height, width = self.pixels
        return (*outer, ceil_div(height, self.rows), ceil_div(width, self.columns))

    @property
    def count(self) -> int:
        return math.prod(self.grid)

    def start(self, axis: int, number: Expr) -> Expr:
        """Where tile `number` starts along the rows (-2) or the columns (-1)."""
        size, extent = (self.rows, self.columns)[axis], self.pixels[axis]
        steps_back = not is_open(extent) and extent % size
        return minimum(number * size, extent - size) if steps_back else number * size

    def extent(self, axis: int, start: Expr) -> Expr:
        """How many rows (-2) or columns (-1) the tile that starts there has."""
        size, extent = (self.rows, self.columns)[axis], self.pixels[axis]
        return minimum(size, extent - index(start)) if is_open(extent) and extent % size else size

    def widths(self, k: Builder, start: Expr) -> Iterator[Expr]:
        """Branch to the code for a whole tile, whose width is fixed, and for one that is cut short."""
        width = k.let(self.extent(-1, start), "width")
        if is_fixed(width):
            yield width
            return
        with k.when(width >= self.columns):
            yield self.columns
        with k.otherwise():
            yield width

    @property
    def typical_count(self) -> float:
        """For costs. A tile that is cut short counts for its share, and more if tiles are wide.

        That is because the smallest calls are all short tiles.
        """
        *outer, height, width = self.pixels
        if is_open(width):
            across = (typical(width) / self.columns + 0.25) * (1 + self.columns / 100)
        else:
            across = ceil_div(width, self.columns)
        return typical(math.prod(outer)) * ceil_div(typical(height), self.rows) * across

    def corner(self, k: Builder, number: Expr) -> list[Expr]:
        *outer, row, column = unravel(number, self.grid)
        return [k.let(i, "corner") for i in (*outer, self.start(-2, row), self.start(-1, column))]

    def chunk(self, tiles: int) -> tuple[int, int]:
        """About this many tiles, as whole rows of the grid or a part of one, cut evenly."""
        *_, height, width = self.grid

        def even(size: int, extent: int) -> int:
            return size if is_open(extent) else ceil_div(extent, ceil_div(extent, min(size, extent)))

        if tiles == WHOLE:
            return height, width
        return even(max(tiles // typical(width), 1), height), even(tiles, width)


def sizes(extent: int, most: int) -> tuple[int, ...]:
    """Tile sizes up to `most`, less those that need as many tiles as a smaller one."""
    if is_open(extent):
        return tuple(range(1, min(bounds(extent)[1], most) + 1))
    return tuple(
        sorted({ceil_div(extent, ceil_div(extent, size)) for size in range(1, min(extent, most) + 1)})
    )


def run_length(extent: int, most: int) -> int:
    """The longest run that wastes at most a sixteenth on the overlap."""
    return max(n for n in sizes(extent, most) if is_open(extent) or -extent % n * 16 <= extent)
