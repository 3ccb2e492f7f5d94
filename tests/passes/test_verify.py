from dataclasses import replace

import pytest
from graphs import graph_of

from relayq.graph import TensorType, Window
from relayq.graph import build as b
from relayq.graph.verify import BrokenGraph, Form, verify
from relayq.passes.simplify import simplify

pytestmark = pytest.mark.hostless

X = b.placeholder("x", (1, 4, 4, 2))
POOL = b.pool("max", X, Window.of([2, 2]))
BROKEN = {
    "lacks": replace(POOL, attrs={"kind": "max"}),
    "may not have axes": b.transpose(X, (0, 2, 1, 3)).with_attrs(axes=[0, 2, 1, 3]),
    "may not have colour": POOL.with_attrs(colour="red"),
    "window does not give": replace(POOL, type=X.type),
    "do not broadcast": replace(b.add(X, 1.0), type=POOL.type),
    "changes the size": replace(b.reshape(X, (-1,)), type=TensorType((3,), "float32")),
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_node_is_named(message):
    with pytest.raises(BrokenGraph, match=message):
        verify(graph_of(BROKEN[message]), Form.LIFTED)


def test_each_form_has_its_ops():
    verify(graph_of(POOL), Form.SIMULATED)
    with pytest.raises(BrokenGraph, match="pool.*fused"):
        verify(graph_of(POOL), Form.FUSED)


def test_the_suite_verifies_every_pass():
    with pytest.raises(BrokenGraph):
        simplify(graph_of(BROKEN["may not have colour"]))
