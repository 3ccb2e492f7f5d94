"""The table of rules, by op name, and the helpers that rules of several kinds need."""

from collections.abc import Callable

from relayq.graph import Node
from relayq.graph import build as b
from relayq.graph.rules import Declined, RuleTable
from relayq.hosts.lifting import Call

RULES = RuleTable()
rule = RULES.rule


def channels_last(layout: str) -> str | None:
    """The primitives' layout for data in this one: NHWC for NCHW. None for blocked layouts such as NCHW4c."""
    if not (layout.isalpha() and layout.isupper()):
        return None
    return f"N{spatial_axes(layout)}C"


def spatial_axes(layout: str) -> str:
    return "".join(axis for axis in "DHW" if axis in layout)


def relayout(x: Node, source: str, destination: str) -> Node:
    return b.transpose(x, [source.index(axis) for axis in destination])


def spatially(call: Call, operation: Callable[[Node], Node], layout: str, result_layout: str = "") -> Node:
    """Apply an operation on channel-last data to the call's first operand, whatever its layout."""
    inner, result_layout = channels_last(layout), result_layout or layout
    if inner is None or channels_last(result_layout) != inner:
        raise Declined
    return relayout(operation(relayout(call.args[0], layout, inner)), inner, result_layout)
