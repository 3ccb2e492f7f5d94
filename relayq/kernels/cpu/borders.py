"""Give each padded conv and pool an input that is already padded: its producer writes the border."""

from dataclasses import replace
from functools import reduce

from relayq.graph.layer import Border, Layer, Operand, arguments_of, with_arguments
from relayq.graph.node import Graph, Node, Shape, TensorType, Window, post_order
from relayq.graph.sizes import always_at_most, coordinates, most
from relayq.graph.view import View
from relayq.passes.commute import same_value
from relayq.passes.fuse import copy_of

Padding = tuple[tuple[int, int], ...]


def _padding(node: Node) -> Padding:
    core = node.attrs["layer"].core if node.op == "layer" else None
    return core.window.padding if core and core.window.padded else ()


def _widest(readers: list[Node]) -> Padding:
    by_axis = (zip(*sides, strict=True) for sides in zip(*map(_padding, readers), strict=True))
    return tuple((reduce(most, before), reduce(most, after)) for before, after in by_axis)


def _fill(reader: Node) -> tuple[Node, View]:
    fill = reader.attrs["layer"].arguments[-1]
    return reader.inputs[fill.source], fill.view


def _same_fill(first: Node, second: Node) -> bool:
    (x, x_view), (y, y_view) = _fill(first), _fill(second)
    return x_view == y_view and (x is y or (x.shape == y.shape and same_value(x, y)))


def _interior(shape: Shape, padding: Padding) -> tuple[Shape, View]:
    """The shape with its padding, and the view of it that leaves the padding out."""
    sides = ((0, 0), *padding, (0, 0))
    padded = tuple(n + before + after for n, (before, after) in zip(shape, sides, strict=True))
    return padded, View.dense(padded).slice([before for before, _ in sides], shape)


def _bordered(producer: Node, padding: Padding, fill: Node, fill_view: View) -> Node:
    layer: Layer = producer.attrs["layer"]
    shape, interior = _interior(layer.shape, padding)
    border = Border(padding, Operand(len(producer.inputs), fill_view))
    bordered = replace(layer, result=TensorType(shape, producer.dtype), output=interior, border=border)
    return bordered.node([*producer.inputs, fill], **producer.attrs)


def _moved(view: View, shape: Shape, interior: View) -> View | None:
    """A view of a dense tensor as one of the bordered tensor, if it is a strided slice."""
    if len(view.shape) != len(shape):
        return None
    dense = View.dense(shape)
    if view == dense:
        return interior
    starts = coordinates(view.offset, shape)
    steps = [stride // unit if unit else 0 for stride, unit in zip(view.strides, dense.strides, strict=True)]
    lasts = [start + (n - 1) * step for start, n, step in zip(starts, view.shape, steps, strict=True)]
    if dense.slice(starts, view.shape, steps) != view or not all(
        always_at_most(0, i) and always_at_most(i, n - 1) for i, n in zip(lasts, shape, strict=True)
    ):
        return None
    return interior.slice(starts, view.shape, steps)


def _served(tensor: Node, graph: Graph, position: dict[Node, int]) -> list[Node]:
    """The readers whose padding the producer of `tensor` can write: all of them want the same fill."""
    layer: Layer = tensor.attrs["layer"]
    users = graph.users[tensor]
    if tensor in graph.outputs or layer.shape != tensor.shape or any(user.op != "layer" for user in users):
        return []
    if any("generator" in node.attrs for node in (tensor, *users)):  # their layouts are settled
        return []
    views = [x.view for user in users for x in user.attrs["layer"].reads if user.inputs[x.source] is tensor]
    if not all(_moved(view, tensor.shape, layer.output) for view in views):
        return []
    readers = [
        user
        for user in users
        if _padding(user)
        and arguments_of(user)[0] is tensor
        and (_fill(user)[0].is_const or position[_fill(user)[0]] < position[tensor])
    ]
    return [reader for reader in readers if _same_fill(reader, readers[0])]


def _with_fills_first(graph: Graph) -> list[Node]:
    """The nodes, ordered so that a computed fill comes before the data that it pads, if it can."""
    order: dict[Node, None] = {}

    def add(root: Node) -> None:
        order.update(dict.fromkeys(post_order([root], stop=order.__contains__)))

    for node in graph.nodes:
        for reader in filter(_padding, graph.users[node]):
            if arguments_of(reader)[0] is node:
                add(_fill(reader)[0])
        add(node)
    return list(order)


def add_borders(graph: Graph) -> Graph:
    """Afterwards no window is padded. A reader that its producer cannot serve gets a bordered copy."""
    position = {node: i for i, node in enumerate(_with_fills_first(graph))}
    rewritten: dict[Node, Node] = {}
    served: set[Node] = set()
    interiors: dict[Node, View] = {}

    def relocate(user: Node, operand: Operand) -> Operand:
        source = user.inputs[operand.source]
        view = _moved(operand.view, source.shape, interiors[source]) if source in interiors else operand.view
        assert view
        return Operand(operand.source, view)

    for old in position:
        inputs = [rewritten[source] for source in old.inputs]
        if old.op != "layer":
            rewritten[old] = old.with_inputs(inputs)
            continue
        node = old.attrs["layer"].with_reads(lambda x, user=old: relocate(user, x)).node(inputs, **old.attrs)
        if _padding(node):
            node = _read_border(node, bordered=old in served)
        readers = [] if node.attrs["layer"].border else _served(old, graph, position)
        if readers:
            fill, view = _fill(readers[0])
            node = _bordered(node, _widest(readers), rewritten.get(fill, fill), view)
            interiors[old] = node.attrs["layer"].output
            served.update(readers)
        rewritten[old] = node
    return graph.with_outputs(rewritten[node] for node in graph.outputs)


def _read_border(node: Node, bordered: bool) -> Node:
    """Widen the core's view of its data to take in the padding."""
    layer: Layer = node.attrs["layer"]
    assert layer.core
    (data, *others), padding = layer.arguments, _padding(node)
    window = layer.core.window.without_padding()
    if not bordered:
        copy = _bordered(copy_of(node.inputs[data.source], data.view), padding, *_fill(node))
        only_pads = (
            layer.core.op == "pool" and window == Window.of([1] * len(padding)) and len(layer.program) == 1
        )
        if only_pads and copy.type == node.type:
            return copy
        return with_arguments(node, [copy, *others], window=window)
    # An axis of extent 1 has lost its stride in the view, so take the strides from the tensor.
    shape, strides = (
        _interior(data.view.shape, padding)[0],
        View.dense(node.inputs[data.source].shape).strides,
    )
    offset = data.view.offset - sum(
        before * stride for (before, _), stride in zip(padding, strides[1:-1], strict=True)
    )
    return with_arguments(node, [Operand(data.source, View(shape, strides, offset)), *others], window=window)
