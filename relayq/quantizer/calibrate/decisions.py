"""What calibration decides for a network, and the graph that simulates those decisions."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from relayq.graph import build as b
from relayq.graph.node import Graph, Node
from relayq.graph.recurrent import with_codes
from relayq.graph.verify import Form, gives
from relayq.quantizer.calibrate.activations import Rounding, Static
from relayq.quantizer.calibrate.network import Network, Place, QuantizedLayer
from relayq.quantizer.calibrate.weights import Weights

WEIGHT_ONLY = "weight_only: 8-bit weights under float activations"


@dataclass
class Decisions:
    """`operands` and `weights` are by layer. `stored` is for the tensors that no layer multiplies.

    `weight_only` has 8-bit weights for some of the layers that are taken out of 8 bits, by their `order`.
    `firing` has the percent of each channel's codes that are not 0, for layers whose data has many that are.
    """

    operands: dict[Place, tuple[Rounding, ...]] = field(default_factory=dict)
    weights: dict[Place, Weights] = field(default_factory=dict)
    stored: dict[Place, Static] = field(default_factory=dict)
    weight_only: dict[int, Weights] = field(default_factory=dict)
    firing: dict[Place, tuple[int, ...]] = field(default_factory=dict)

    def data(self, layer: QuantizedLayer) -> Rounding | None:
        return self.operands[layer.place][0] if layer.operands else None


class Simulation:
    """Replaces marks by quantize and dequantize pairs, and weights by their dequantized codes.

    `only` limits that to the layers with those `order`s. A subclass may simulate the same in another way.
    """

    def __init__(self, network: Network, decisions: Decisions, only: Collection[int] | None = None) -> None:
        self.network, self.decisions = network, decisions
        self.layers = {layer.place: layer for layer in network.layers if only is None or layer.order in only}
        self.orders = {layer.order for layer in self.layers.values()}
        self._sources: dict[Place, Node] = {}
        self._rounded: dict[tuple[Place, Rounding], Node] = {}

    @gives(Form.SIMULATED)
    def graph(self) -> Graph:
        return self.network.graph.rewrite(self._rewrite)

    def showing(self, places: Sequence[Place]) -> Graph:
        """The same graph, with the tensors at these places as its outputs."""
        return self.graph().with_outputs(self._sources[place] for place in places)

    def tensor(self, place: Place, x: Node) -> Node:
        """Any node of the result that is not a mark."""
        return x

    def round(self, x: Node, rounding: Rounding) -> Node:
        return rounding.emit(x, self.network.config.dtype_input)

    def operands(self, data: Node, weights: Weights) -> tuple[Node, Node]:
        """What a conv multiplies. A table has no `data` to change."""
        return data if weights.absorbed is None else b.div(data, weights.absorbed), weights.emit()

    def _rewrite(self, old: Node, node: Node) -> Node:
        place = self.network.places[old]
        if old.op == "mark":
            rounding = self._shared(place)
            return self._read(place, rounding) if rounding else node.inputs[0]
        if place in self.layers:
            node = self._layer(self.layers[place], node)
        elif old.op == "conv":
            exact = [self._sources[self.network.places[x]] for x in old.inputs]
            if old.info and old.info.precision != "int8" and old.info.order in self.decisions.weight_only:
                exact[:2] = self.operands(exact[0], self.decisions.weight_only[old.info.order])
            node = node.with_inputs(exact)
        self._sources[place] = self.tensor(place, node)
        return self._sources[place]

    def _shared(self, place: Place) -> Static | None:
        """How the readers that do not multiply see a tensor: as the 8-bit copy that is stored anyway."""
        tensor = self.network.tensors[place]
        if not tensor.readers:
            from_int8 = tensor.producer is not None and tensor.producer.order in self.orders
            return self.decisions.stored.get(place) if from_int8 else None
        readers = [
            layer for layer in tensor.readers if layer.place in self.layers and layer.operands[0] == place
        ]
        copies = [copy for layer in readers if isinstance(copy := self.decisions.data(layer), Static)]
        return max(copies, key=lambda copy: copy.scheme.bits, default=None)

    def _read(self, place: Place, rounding: Rounding) -> Node:
        if (place, rounding) not in self._rounded:
            self._rounded[place, rounding] = self.round(self._sources[place], rounding)
        return self._rounded[place, rounding]

    def _layer(self, layer: QuantizedLayer, node: Node) -> Node:
        weights = self.decisions.weights.get(layer.place)
        if node.op == "scan":
            assert weights
            return with_codes(node, weights.codes, weights.scale)
        if node.op == "gather":
            assert weights
            indices, table = self.operands(node.inputs[1], weights)
            return node.with_inputs([table, indices])
        factors = tuple(map(self._read, layer.operands, self.decisions.operands[layer.place]))
        if weights is None:
            return node.with_inputs([*factors, node.inputs[2]])
        node = node.with_inputs([*self.operands(factors[0], weights), node.inputs[2]])
        if layer.place in self.decisions.firing:
            node = node.with_attrs(firing=self.decisions.firing[layer.place])
        return node if weights.correction is None else b.add(node, weights.correction)
