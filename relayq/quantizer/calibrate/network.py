"""The layers and tensors of an annotated graph, under keys that stay the same when its marks change."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter

import numpy as np

from relayq.config import LayerOptions, QConfig
from relayq.graph.node import Graph, LayerInfo, Node
from relayq.graph.recurrent import Operands
from relayq.graph.sizes import is_open
from relayq.passes.layer_table import by_index, by_name, layer_table
from relayq.passes.marks import FOR_RUNTIMES, is_quantized, mark_tensors
from relayq.passes.simplify import without
from relayq.quantizer.calibrate.judging import Judge

# A node's position in the graph's post-order, marks left out. A mark has the place of what it marks.
Place = int


@dataclass(frozen=True, eq=False)
class QuantizedLayer:
    """A conv, embedding or recurrence to quantize. `operands` are the marked tensors that it multiplies."""

    place: Place
    node: Node
    info: LayerInfo
    operands: tuple[Place, ...]
    options: LayerOptions
    for_runtimes: bool = False

    @property
    def order(self) -> int:
        assert self.info.order is not None
        return self.info.order

    @property
    def weights(self) -> np.ndarray | None:
        """None for a product of two activations."""
        weights = _weights_of(self.node)
        return weights.value if weights.is_const else None

    @property
    def has_filters(self) -> bool:
        """Whether it is a conv with one constant set of filters, which can absorb channel scales."""
        return self.node.op == "conv" and self.weights is not None and self.weights.ndim == self.node.rank

    @property
    def groups(self) -> int:
        return self.node.attrs["groups"]

    @property
    def is_summed_in_pairs(self) -> bool:
        """Whether a runtime may sum its products as `numerics.pairs` says. None does in a depthwise conv."""
        if not (self.for_runtimes and self.has_filters):
            return False
        return self.groups == 1 or self.node.inputs[1].shape[-1] > 1


@dataclass(frozen=True, eq=False)
class MarkedTensor:
    """A marked tensor. `readers` multiply it, and `producer` is the latest layer on the way to it."""

    node: Node
    readers: list[QuantizedLayer]
    producer: LayerInfo | None
    has_other_readers: bool
    required: bool

    @property
    def channels(self) -> int:
        """The places of an open last axis share one range."""
        return 1 if is_open(self.node.shape[-1]) else self.node.shape[-1]


class Network:
    def __init__(self, graph: Graph, config: QConfig) -> None:
        self.graph, self.config = graph, config
        self.places: dict[Node, Place] = {}
        self.layers: list[QuantizedLayer] = []
        self.tensors: dict[Place, MarkedTensor] = {}
        options = options_by_order(graph, config)
        latest: dict[Node, tuple[Place, LayerInfo | None]] = {}
        place = -1
        for node in graph.nodes:
            latest[node] = max(
                (latest[source] for source in node.inputs), key=itemgetter(0), default=(-1, None)
            )
            if node.op == "mark":
                self._add_tensor(node, producer=latest[node][1])
                continue
            self.places[node] = place = place + 1
            if node.info and node.info.order is not None:
                latest[node] = place, node.info
                # The layers of an imported QDQ model have their scales already, and no marks.
                if (is_quantized(node) and node.inputs[0].op == "mark") or _is_table_to_quantize(node):
                    self._add_layer(node, node.info, options[node.info.order])

    @cached_property
    def judge(self) -> Judge:
        return Judge(self.graph)

    def _add_tensor(self, mark: Node, producer: LayerInfo | None) -> None:
        place = self.places[mark] = self.places[mark.inputs[0]]
        others = not all(map(is_quantized, self.graph.users[mark]))
        known = self.tensors.get(place) or MarkedTensor(
            mark.inputs[0], [], producer, False, mark.attrs["required"]
        )
        self.tensors[place] = replace(known, has_other_readers=known.has_other_readers or others)

    def _add_layer(self, node: Node, info: LayerInfo, options: LayerOptions) -> None:
        marks = [source for source in node.inputs if source.op == "mark" and node.op == "conv"]
        operands, for_runtimes = tuple(self.places[mark] for mark in marks), FOR_RUNTIMES in self.graph.attrs
        layer = QuantizedLayer(self.places[node], node, info, operands, options, for_runtimes)
        self.layers.append(layer)
        for place in dict.fromkeys(layer.operands):
            self.tensors[place].readers.append(layer)

    def with_float(self, reasons: Mapping[int, str]) -> Network:
        """The network that annotation gives when it skips these layers, named by their `order`."""
        if not reasons:
            return self

        def skip(_: Node, node: Node) -> Node:
            if not node.info or node.info.order is None or node.info.order not in reasons:
                return node
            return node.with_attrs(
                info=replace(node.info, precision="float32", reason=reasons[node.info.order])
            )

        return Network(mark_tensors(without(self.graph, "mark").rewrite(skip)), self.config)


def options_by_order(graph: Graph, config: QConfig) -> dict[int | None, LayerOptions]:
    """Each layer's options. A key of `layer_options` that selects no layer is an error."""
    table = layer_table(graph)
    keys: dict[int | None, list[int | str]] = {info.order: [] for info in table}
    for key in config.layer_options:
        option = "layer_options"
        for info in by_name(table, [key], option) if isinstance(key, str) else by_index(table, [key], option):
            keys[info.order].append(key)
    shared = config.for_layer(())
    return {order: config.for_layer(own) if own else shared for order, own in keys.items()}


def _is_table_to_quantize(node: Node) -> bool:
    """Also a recurrence: its state is rounded at each step, so it too has only weights to calibrate."""
    wanted = node.op in ("gather", "scan") and node.info is not None and node.info.precision == "int8"
    return wanted and _weights_of(node).is_const and _weights_of(node).dtype == "float32"


def _weights_of(node: Node) -> Node:
    if node.op == "scan":
        return Operands(*node.inputs).weights
    return node.inputs[0 if node.op == "gather" else 1]
