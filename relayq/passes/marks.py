"""Which tensors are stored in 8 bits, and who reads the rounded copy.

The input of an 8-bit layer has to be rounded. Any other tensor is rounded only to save memory traffic, so
each of `_Policy.reasons_to_keep` is enough to leave it in float.
"""

import math
from collections.abc import Iterator

import numpy as np

from relayq.graph import build as b
from relayq.graph.node import Graph, Node
from relayq.graph.ops import Kind, kind
from relayq.graph.sizes import typical
from relayq.graph.verify import Form, gives
from relayq.passes.attention import is_softmax_sum
from relayq.passes.groups import find_groups
from relayq.passes.sensitivity import fragile

# Rounding a tensor with fewer values a sample would save nothing.
TINY = 4096
# A constant of this size stands for "infinitely far", as -10000 does in BERT's masks.
MASK_SIZE = 1000
# In products for each result.
SHORT_SUM = 128
FOR_RUNTIMES = "for_runtimes"
"""The attribute of a graph that is to be exported to other runtimes."""
INTEGRAL = "integral"
"""The attribute of a graph that may store no float tensor between its layers."""


def is_quantized(node: Node) -> bool:
    """Whether this is a conv that is to run in 8 bits and does not yet."""
    return node.op == "conv" and node.dtype == "float32" and bool(node.info and node.info.precision == "int8")


@gives(Form.ANNOTATED)
def mark_tensors(graph: Graph) -> Graph:
    """Put a `mark` on each tensor to round. Those that an 8-bit layer multiplies are `required`."""
    for_runtimes = graph.attrs.get(FOR_RUNTIMES, False)
    policy = (_RuntimePolicy if for_runtimes else _IntegralPolicy if graph.attrs.get(INTEGRAL) else _Policy)(
        graph
    )
    copies: dict[Node, Node] = {}
    marks: dict[Node, Node] = {}

    def read(user: Node, position: int) -> Node:
        source = user.inputs[position]
        if not is_quantized(user):
            return marks[source] if source in marks and policy.reads_rounded(user, source) else copies[source]
        if position == 1 and not source.is_const:
            return b.identity("mark", copies[source], required=True, weights=True)
        return marks[source] if position == 0 else copies[source]

    for node in graph.nodes:
        copies[node] = node.with_inputs(read(node, position) for position in range(len(node.inputs)))
        if node in policy.required or not (for_runtimes or any(policy.reasons_to_keep(node))):
            marks[node] = b.identity("mark", copies[node], required=node in policy.required)
    return graph.with_outputs(copies[node] for node in graph.outputs)


class _Policy:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.groups, _ = find_groups(graph)
        self.required = {node.inputs[0] for node in graph.nodes if is_quantized(node)}
        self.between_layers = _between_quantized(graph)
        self.exact = _needed_exactly(graph)
        self.fragile = fragile(graph)
        self.unbounded = _unbounded(graph)
        norms = (group for group in self.groups.values() if group.head and group.head.op == "reduce")
        self.normalized = {node for group in norms for node in group.members}

    def reasons_to_keep(self, node: Node) -> Iterator[str]:
        """Why a tensor that no 8-bit layer multiplies stays in float. Stop at the first."""
        if node not in self.between_layers:
            yield "it is not between 8-bit layers"
        if node not in self.groups or kind(node) is Kind.VIEW or node.dtype != "float32":
            yield "it is not a stored float"
        if _is_tiny(node):
            yield "it is tiny"
        if node in self.exact:
            yield "an output or a float layer gets its values"
        if node in self.fragile:
            yield "it is compared, or a small change in it can be a large one later"
        if node in self.unbounded:
            yield "it may be masked or infinite on other data"
        if node.op == "gather" and not node.info:
            yield "it only moves what is marked already, as in a resize"
        if not self.normalized.isdisjoint((node, *self.graph.users[node])):
            yield "it is part of a norm or a softmax, or of the residual stream that one reads"
        if self._moves_into_layer(node):
            yield "the mark of the layer that it moves into covers it"

    def reads_rounded(self, user: Node, source: Node) -> bool:
        """A tensor is stored once, so its other readers take the 8-bit copy too, if they may."""
        if is_softmax_sum(user):  # Dividing by the sum of the rounded values cancels part of their error.
            return True
        is_float_anyway = source.op == "input" or source in self.normalized or _is_tiny(source)
        needs_exact = _reads_exactly(user, self.exact) or user in self.normalized or source in self.fragile
        return not is_float_anyway and not needs_exact

    def _moves_into_layer(self, node: Node) -> bool:
        users = self.graph.users
        while len(users[node]) == 1 and _moves(users[node][0]):
            node = users[node][0]
            if node in self.required or any(map(is_quantized, users[node])):
                return True
        return False


class _IntegralPolicy(_Policy):
    """Every stored tensor is rounded, whether or not that saves time."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        stored = (x for x in self.groups if x in self.between_layers and kind(x) is not Kind.VIEW)
        self.required |= {x for x in stored if x.dtype == "float32" and not self._moves_into_layer(x)}

    def reads_rounded(self, user: Node, source: Node) -> bool:
        return source.op != "input"


class _RuntimePolicy(_Policy):
    """ONNX Runtime runs a conv, an add or a pool in 8 bits only if its result is rounded too."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        for node in graph.nodes:
            if self._could_run_in_8_bits(node):
                end = self._with_activation(node)
                self.required.update(() if end in self.fragile or end in graph.outputs else [end])

    def _could_run_in_8_bits(self, node: Node) -> bool:
        if node.op == "conv":
            is_conv = is_quantized(node) and bool(node.info and "conv" in node.info.op)
            has_pixels = math.prod(node.inputs[0].shape[1:-1]) > 1
            return is_conv and has_pixels and not self._is_cheap_before_a_curve(node)
        variables = {x for x in node.inputs if not x.is_const}
        return (node.op == "pool" or (node.op == "add" and len(variables) > 1)) and variables <= self.required

    def _is_cheap_before_a_curve(self, conv: Node) -> bool:
        """An activation such as SiLU runs in float.

        A short sum saves less than conversions around it cost.
        """
        end = self._with_activation(conv)
        is_curved = any(user.op in ("mul", "sigmoid", "tanh", "erf") for user in self.graph.users[end])
        return is_curved and math.prod(conv.inputs[1].shape[1:]) < SHORT_SUM

    def _with_activation(self, node: Node) -> Node:
        """The end of the bias, factor, relu and cap that follow a node, which a runtime makes part of it."""
        while len(users := self.graph.users[node]) == 1 and node not in self.graph.outputs:
            (user,) = users
            if user.op not in ("add", "mul", "max", "min") or not user.inputs[1].is_const:
                break
            node = user
        return node

    def reads_rounded(self, user: Node, source: Node) -> bool:
        is_float_anyway = source.op == "input" or source in self.normalized
        return not is_float_anyway and source not in self.fragile


def _unbounded(graph: Graph) -> set[Node]:
    """The tensors whose range calibration cannot vouch for: what they mix in is no layer's activation."""
    found = set(graph.inputs)
    for node in graph.nodes:
        is_bounded = node.op in ("conv", "scan", "sigmoid", "tanh", "erf") or (
            node.op == "gather" and node.info
        )
        if not is_bounded and (found.intersection(node.inputs) or _may_leave_its_range(node)):
            found.add(node)
    return found


def _may_leave_its_range(node: Node) -> bool:
    if node.op == "select" and node.inputs[0] is not node.inputs[1]:  # The samples may miss a branch.
        return True
    if node.op in ("add", "sub") and any(
        x.is_const and np.abs(x.value).max() >= MASK_SIZE for x in node.inputs
    ):
        return True
    return node.op in ("log", "opaque") or (node.op == "div" and not _is_divisor_of_a_norm(node.inputs[1]))


def _is_divisor_of_a_norm(divisor: Node) -> bool:
    return divisor.is_const or divisor.op in ("sqrt", "reduce")


def _is_tiny(node: Node) -> bool:
    return typical(math.prod(node.shape[1:])) < TINY


def _moves(node: Node) -> bool:
    """Whether each result is one of the input's values."""
    return kind(node) is Kind.VIEW or node.op in ("pad", "concat") or node.attrs.get("kind") in ("max", "min")


def _reads_exactly(user: Node, exact: set[Node]) -> bool:
    is_float_layer = kind(user) is Kind.BARRIER or (user.op == "conv" and not is_quantized(user))
    return is_float_layer or (_moves(user) and user in exact)


def _needed_exactly(graph: Graph) -> set[Node]:
    """The tensors that reach an output or a float layer unchanged but for their arrangement."""
    exact = set(graph.outputs)
    for node in reversed(graph.nodes):
        if _reads_exactly(node, exact):
            exact.update(node.inputs)
    return exact


def _between_quantized(graph: Graph) -> set[Node]:
    after: set[Node] = set()
    before: set[Node] = set()
    for node in graph.nodes:
        if is_quantized(node) or after.intersection(node.inputs):
            after.add(node)
    for node in reversed(graph.nodes):
        if is_quantized(node) or node in before:
            before.update(node.inputs)
    return after & before
