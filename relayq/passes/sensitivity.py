"""Find the values in which a small change matters, so that passes neither reorder nor round them."""

from collections.abc import Callable, Iterable

from relayq.graph.node import Graph, Node
from relayq.graph.ops import Kind, kind


def deciding(graph: Graph, known: Iterable[Node] = ()) -> set[Node]:
    """The values on which some result jumps: the last bit of `x / 41` decides `floor(x / 41)`."""
    return _upstream(graph, _decides_on, known)


def fragile(graph: Graph, known: Iterable[Node] = ()) -> set[Node]:
    """Those that decide, and those near whose zero a result has no bound on its slope, as `1 / x` has."""
    return _upstream(graph, lambda node: (*_decides_on(node), *_has_pole_in(node)), known)


def _decides_on(node: Node) -> tuple[Node, ...]:
    match node.op:
        case "round":
            return () if node.attrs.get("tolerant") else node.inputs
        case "quantize":
            return node.inputs[:1] if node.attrs.get("imported") else ()
        case "select":  # On its own sign, as in a leaky relu, a value meets the other branch at zero.
            return () if node.inputs[0] is node.inputs[1] else node.inputs[:1]
        case "cast":
            return () if "float" in node.dtype or "float" not in node.inputs[0].dtype else node.inputs
        case "routine":
            decides = {
                "largest": slice(None),
                "places": slice(None),
                "suppress": slice(None),
                "branch": slice(1),
            }
            return node.inputs[decides.get(node.attrs["kind"], slice(0))]
        case "opaque":  # It may do anything.
            return () if "numpy" in node.attrs else node.inputs
    return ()


def _has_pole_in(node: Node) -> tuple[Node, ...]:
    return node.inputs[-1:] if node.op in ("div", "sqrt", "log") else ()


def _passes_on(node: Node) -> bool:
    """Sums have rounding errors of their own, in an order that no model can count on. Codes hide the rest."""
    if node.op in ("reduce", "pool"):
        return node.attrs["kind"] != "sum"
    is_plain = kind(node) in (Kind.ELEMENTWISE, Kind.VIEW) and node.op not in ("quantize", "narrow")
    return is_plain or node.op in ("pad", "concat", "gather", "mark")


def _upstream(graph: Graph, direct: Callable[[Node], Iterable[Node]], known: Iterable[Node]) -> set[Node]:
    found = set(known)
    for node in reversed(graph.nodes):
        found.update(node.inputs if node in found and _passes_on(node) else direct(node))
    return found
