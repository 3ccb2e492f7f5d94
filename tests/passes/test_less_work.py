"""The passes that spare a network work leave its results as they were."""

import numpy as np
import pytest
from graphs import assert_close, conv, graph_of, random_array, random_inputs

from relayq.graph import LayerInfo, Window
from relayq.graph import build as b
from relayq.graph import compose as c
from relayq.graph.ops import evaluate
from relayq.passes.channel_order import sort_channels
from relayq.passes.marks import mark_tensors
from relayq.passes.pool_order import reorder_pools
from relayq.passes.simplify import simplify
from relayq.passes.unread import drop_unread

pytestmark = pytest.mark.hostless

INT8 = LayerInfo("conv2d", precision="int8", order=0)


def assert_same_results(changed, graph):
    inputs = random_inputs(np.random.default_rng(0), graph)
    for found, expected in zip(evaluate(changed, *inputs), evaluate(graph, *inputs), strict=True):
        assert_close(found, expected, 1e-4)


def convs_of(graph):
    return [node for node in graph.nodes if node.op == "conv"]


def firing_conv(rng, x, filters=8, groups=1):
    y = conv(rng, x, filters, (1, 3), groups, padding=[(0, 0), (1, 1)])
    if groups == 1:
        y = y.with_attrs(info=INT8, firing=tuple(rng.integers(101, size=x.shape[-1]).tolist()))
    return c.relu(b.add(b.mul(y, 0.3), rng.normal(size=filters)))


@pytest.mark.parametrize("seed", range(60))
def test_sorting_the_channels_of_a_random_network(seed):
    rng = np.random.default_rng(seed)
    tensors = [firing_conv(rng, b.placeholder("x", (1, 8, 8, 8)))]

    def other(like):
        return rng.choice([y for y in tensors if y.shape == like.shape])

    steps = [
        *[lambda x: firing_conv(rng, x, int(rng.choice([8, 16])))] * 5,
        lambda x: firing_conv(rng, x, groups=2),
        lambda x: b.add(x, other(x)),
        lambda x: b.concat([x, other(x)], 3),
        lambda x: b.concat([x, b.const(random_array(rng, x.shape))], 3),
        lambda x: b.mul(x, b.reduce("max", other(x), [int(rng.integers(1, 4))])),
        lambda x: b.mul(x, random_array(rng, x.shape[-int(rng.integers(1, 4)) :])),
        lambda x: b.pool("max", x, Window.of((3, 3), padding=[(1, 1)] * 2), random_array(rng, x.shape[-1:])),
        lambda x: b.transpose(x, (0, 2, 1, 3)),
        lambda x: b.transpose(x, (0, 1, 3, 2)) if x.shape[-1] == 8 else x,
        lambda x: b.slice_axis(x, 3, None, None, -1),
    ]
    for _ in range(8):
        tensors.append(steps[rng.integers(len(steps))](rng.choice(tensors[-2:])))
    graph = graph_of(firing_conv(rng, tensors[-1]), *([rng.choice(tensors)] * (seed % 4 == 0)))
    assert_same_results(sort_channels(graph), graph)


def test_silent_channels_end_up_in_the_same_words():
    rng = np.random.default_rng(0)
    hidden = c.relu(conv(rng, b.placeholder("x", (1, 4, 4, 4)), 8, (1, 1)))
    graph = graph_of(conv(rng, hidden, 4, (1, 1)).with_attrs(info=INT8, firing=(100, 0) * 4))
    assert sort_channels(graph).outputs[0].info.density == 0.5
    assert sort_channels(graph.with_outputs([*graph.outputs, hidden])).outputs[0].info.density == 1


@pytest.mark.parametrize("also_read", [False, True])
def test_only_the_token_that_is_read_is_computed(also_read):
    rng, x = np.random.default_rng(0), b.placeholder("x", (2, 6, 6))
    queries, keys = (conv(rng, x, 6, (1,)) for _ in range(2))
    scores = b.conv(queries, b.reshape(keys, (2, 6, 1, 6)), Window.of((1,)))
    mixed = b.add(c.softmax(b.add(scores, random_array(rng, (6, 6)))), x)
    heads = b.transpose(b.reshape(mixed, (2, 6, 2, 3)), (0, 1, 3, 2))
    last = conv(rng, b.reshape(heads, (2, 6, 6)), 5, (1,))
    graph = graph_of(b.slice_axis(last, 1, 2, 3), *[mixed] * also_read)
    assert_same_results(drop_unread(graph), graph)
    assert [node.shape[1] for node in convs_of(drop_unread(graph))] == (
        [6, 6, 6, 1] if also_read else [1, 6, 1, 1]
    )


def test_what_mixes_the_tokens_is_computed_whole():
    rng = np.random.default_rng(0)
    y = conv(rng, b.placeholder("x", (1, 6, 6)), 6, (1,))
    for mixed in (c.softmax(y, 1), conv(rng, y, 6, (3,)), b.add(y, b.transpose(y, (0, 2, 1)))):
        graph = graph_of(b.slice_axis(conv(rng, mixed, 3, (1,)), 1, 1, 3))
        assert_same_results(drop_unread(graph), graph)


@pytest.mark.parametrize("count_padding", [False, True])
def test_pools_change_places_with_pointwise_convs(count_padding):
    rng, x = np.random.default_rng(0), b.placeholder("x", (1, 7, 6, 16))

    def layer(x, filters):
        return b.add(conv(rng, x, filters, (1, 1)).with_attrs(info=INT8), rng.normal(size=filters))

    def mean(x, window):
        return c.average_pool(x, window, count_padding=count_padding)

    halved = mean(layer(x, 8), Window.of((2, 2), (2, 2)))
    blurred = layer(mean(x, Window.of((3, 3), padding=[(1, 1)] * 2)), 4)
    graph = mark_tensors(simplify(graph_of(halved, blurred)))
    reordered = reorder_pools(graph)
    assert_same_results(reordered, graph)
    assert [x.shape for x in reordered.nodes if x.op == "pool"] == [(1, 3, 3, 16), (1, 7, 6, 4)]


def test_a_conv_between_two_pools_changes_places_with_one():
    rng, x = np.random.default_rng(0), b.placeholder("x", (1, 6, 6, 16))
    blurred = c.average_pool(x, Window.of((3, 3), padding=[(1, 1)] * 2))
    y = conv(rng, blurred, 4, (1, 1)).with_attrs(info=INT8)
    graph = mark_tensors(simplify(graph_of(c.average_pool(y, Window.of((2, 2), (2, 2))))))
    assert_same_results(reorder_pools(graph), graph)
