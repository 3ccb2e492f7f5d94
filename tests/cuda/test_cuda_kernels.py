"""Every CUDA generator against the NumPy reference, and against the CPU's kernels."""

import numpy as np
import pytest
from chains import random_chain
from gpus import DP4A, check, counted, in_network, planned, random_knobs, run, runnable
from graphs import assert_close, conv, graph_of, random_conv, random_inputs, requantized
from kernels.test_cpu_kernels import OTHERS, mobile_block, seeds

from relayq.errors import RelayqError
from relayq.graph import Window
from relayq.graph import build as b
from relayq.graph import compose as c
from relayq.graph.ops import evaluate
from relayq.kernels.jit import compile_graph, compile_kernel

pytestmark = pytest.mark.cuda

PADDED = {"padding": [(1, 1), (1, 1)]}


def aligned_conv(rng):
    """A conv that suits the tensor cores, with tiles that hang over every edge."""
    groups, depth, filters = (
        int(rng.choice([1, 1, 2])),
        16 * int(rng.integers(1, 7)),
        8 * int(rng.integers(1, 12)),
    )
    shape = (int(rng.integers(1, 3)), *rng.integers(8, 15, 2).tolist(), groups * depth)
    x = b.placeholder("x", shape, str(rng.choice(["uint8", "int8"])))
    size, strides = [int(rng.choice([1, 3]))] * 2, [int(rng.choice([1, 1, 2]))] * 2
    sums = conv(rng, x, groups * filters, size, groups, strides=strides, padding=[(size[0] // 2,) * 2] * 2)
    return graph_of(sums if rng.random() < 0.5 else requantized(rng, sums))


def check_with_random_knobs(rng, graph, arch, **fixed):
    """The defaults agree with the reference, and other knobs with the defaults to the bit."""
    inputs, compiled = random_inputs(rng, graph), compile_graph(graph, target=runnable(arch))
    (expected,), node = compiled(*inputs), compiled.graph.outputs[0]
    assert_close(expected, evaluate(graph, *inputs)[0])
    kernel = node.attrs["kernel"]
    compiled.functions[node] = compile_kernel(kernel, runnable(arch), random_knobs(rng, kernel, fixed))
    launches = counted(lambda: np.testing.assert_array_equal(compiled(*inputs)[0], expected))
    # With a ragged last filter, nvcc narrows 128-bit reads. They take no more passes, but count as conflicts.
    if kernel.layer.shape[-1] // kernel.layer.core.groups % 4 == 0:
        assert not any(launch["bank_conflicts"] for launch in launches)
    return kernel


@pytest.mark.parametrize("seed", seeds(1, 6))
def test_random_convs_and_knobs(seed):
    rng = np.random.default_rng(seed)
    check_with_random_knobs(rng, random_conv(rng, depthwise=seed % 3 == 2), arch=(DP4A, 80, 75, 80)[seed % 4])


@pytest.mark.parametrize("seed", seeds(1, 4))
def test_random_aligned_convs_and_knobs(seed):
    rng = np.random.default_rng(seed)
    kernel = check_with_random_knobs(rng, aligned_conv(rng), arch=(80, DP4A, 75, 90)[seed % 4])
    assert kernel.name == ("cuda.conv2d_nchwc_dp4a" if seed % 4 == 1 else "cuda.conv2d_mma")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_row_of_the_window_shares_one_tile(seed):
    rng, (arch, width, before, stride) = (
        np.random.default_rng(seed),
        [(90, 3, 1, 1), (75, 3, 1, 2), (80, 5, 1, 1), (86, 2, 0, 1)][seed],
    )
    x = b.placeholder("x", (2, 9, int(rng.integers(3, 12)), 48 * stride), ("uint8", "int8")[seed % 2])
    window = {"strides": (stride, 1), "padding": [(1, 1), (before, width - 1 - before)]}
    graph = graph_of(requantized(rng, conv(rng, x, 48, (3, width), stride, **window), dtype=x.dtype))
    assert check_with_random_knobs(rng, graph, arch, reuse=width).space()["reuse"] == (0, width)


@pytest.mark.slow
def test_tiles_beyond_48_kib():
    rng = np.random.default_rng(0)
    graph = graph_of(requantized(rng, conv(rng, b.placeholder("x", (1, 64, 64, 128), "uint8"), 512, (1, 1))))
    tiles = {
        "mma": 1,
        "rows": 4,
        "columns": 16,
        "down": 32,
        "across": 8,
        "slices": 1,
        "unroll": 8,
        "stages": 3,
    }
    check_with_random_knobs(rng, graph, 86, **tiles)


@pytest.mark.slow
@pytest.mark.parametrize("arch", [75, 80, 86])
def test_codes_saturate_and_round_to_even(arch):
    x = b.placeholder("x", (2, 8))
    values = np.float32(
        [
            -np.inf,
            -3e9,
            -128.5,
            -127.5,
            -0.5,
            0.5,
            1.5,
            2.5,
            3.4,
            126.5,
            127.5,
            254.5,
            255.5,
            4e4,
            3e9,
            np.inf,
        ]
    )
    found = run(graph_of(b.narrow(x, "uint8"), b.narrow(x, "int8")), arch, [values.reshape(2, 8)])
    for codes, least in zip(found, (0, -128), strict=True):
        np.testing.assert_array_equal(codes.ravel(), np.rint(values).clip(least, least + 255))


@pytest.mark.parametrize("seed", seeds(1, 5))
def test_strided_first_layers_slide_over_patches(seed):
    rng = np.random.default_rng(seed)
    size, stride, before = [(7, 2, 3), (3, 2, 0), (11, 4, 2), (8, 8, 0), (3, 2, 1), (6, 2, 2)][seed]
    samples, channels = int(rng.integers(1, 3)), int(rng.integers(1, 4))
    image = b.placeholder("x", (samples, channels, *(stride * rng.integers(5, 9, 2)).tolist()))
    x = b.quantize(c.channels_last(image), rng.uniform(0.01, 0.03, channels), 100)
    padding = [(before, int(rng.integers(size // 2 + 1))), (before, before)]
    sums = conv(rng, x, int(rng.choice([6, 16, 40])), (size, size), strides=(stride, stride), padding=padding)
    graph = graph_of(requantized(rng, sums))
    kernel = check_with_random_knobs(rng, graph, arch=(75, 80)[seed % 2])
    assert [each.name for each in planned(graph, 75)] == ["cuda.clear_flag", "cuda.map", "cuda.conv2d_nchw"]
    assert max(kernel.layer.core.window.strides) == 1


@pytest.mark.slow
@pytest.mark.parametrize("channels", [12, 24, 48, 96])
def test_every_width_of_block(channels):
    rng = np.random.default_rng(channels)
    x = in_network(b.placeholder("x", (2, 7, 6, channels), "uint8"))
    wide = requantized(rng, conv(rng, x, 64, (3, 3), **PADDED))
    grouped = requantized(rng, conv(rng, wide, channels, (3, 3), 4, **PADDED))
    depthwise = requantized(rng, conv(rng, grouped, channels, (3, 3), channels, **PADDED))
    graph = graph_of(c.mean(b.dequantize(depthwise, 0.1), [1, 2]), in_network(b.concat([depthwise, wide], 3)))
    inputs = random_inputs(rng, graph)
    for found, expected in zip(run(graph, DP4A, inputs), compile_graph(graph)(*inputs), strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("seed", seeds(0, 8))
def test_random_chains(seed):
    check(random_chain(np.random.default_rng(seed)), (75, 80)[seed % 2])


@pytest.mark.slow
def test_other_layers():
    long_rows = c.softmax(b.placeholder("long rows", (2, 1000)))
    launches = counted(lambda: check(graph_of(long_rows, *(make() for make in OTHERS.values())), 75))
    assert not [launch for launch in launches if launch["bank_conflicts"] and "dense" not in launch["kernel"]]


@pytest.mark.slow
@pytest.mark.parametrize("arch", [DP4A, 75, 90])
def test_packed_networks_equal_the_cpu_to_the_bit(arch):
    rng = np.random.default_rng(0)
    block = mobile_block(rng)
    (x,) = block.outputs
    joined = b.concat([b.slice_axis(x, 3, 8, 24), in_network(b.slice_axis(x, 3, 0, 16))], 3)
    last = requantized(
        rng, conv(rng, b.slice_axis(joined, 1, None, None, -2), 40, (3, 3), **PADDED), dtype="int8"
    )
    graph = graph_of(c.mean(b.dequantize(last, 0.1), [1, 2]), c.channels_first(in_network(last)))
    inputs = random_inputs(rng, graph)
    for found, expected in zip(run(graph, arch, inputs), compile_graph(graph)(*inputs), strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.slow
def test_large_windows():
    rng = np.random.default_rng(0)
    x = in_network(b.placeholder("x", (1, 13, 12, 8), "uint8"))
    sums = [conv(rng, x, 8, (size, size), 8, padding=[(3, 3)] * 2) for size in (7, 9)]
    check(graph_of(*sums, b.pool("sum", x, Window.of((13, 12)))), 75)


@pytest.mark.slow
def test_groups_of_any_size():
    rng = np.random.default_rng(0)
    x = in_network(b.placeholder("x", (1, 5, 6, 60), "uint8"))
    check(graph_of(*(conv(rng, x, 120, (3, 3), 60 // depth, **PADDED) for depth in (1, 4, 6, 10))), 75)


@pytest.mark.slow
@pytest.mark.parametrize("arch", [60, DP4A, 75, 80])
def test_extreme_products_are_exact(arch):
    weights = b.const(np.full((8, 1, 1, 32), -128, "int8"))
    sources = [b.placeholder(dtype, (1, 4, 4, 32), dtype) for dtype in ("uint8", "int8")]
    graph = graph_of(*(b.conv(x, weights, Window.of([1, 1])) for x in sources))
    check(
        graph, arch, [np.full(x.shape, value, x.dtype) for x, value in zip(sources, (255, -128), strict=True)]
    )


@pytest.mark.slow
def test_weights_and_padding_known_only_at_run_time():
    """As in attention, and with ranges that are measured for each sample."""
    x = b.placeholder("x", (2, 6, 5, 32), "uint8")
    weights = b.transpose(b.placeholder("w", (2, 32, 3, 3, 24), "int8"), (0, 4, 2, 3, 1))
    graph = graph_of(
        b.conv(x, weights, Window.of((3, 3), **PADDED), fill=b.placeholder("z", (2, 1, 1, 1), "uint8"))
    )
    assert [kernel.name for kernel in planned(graph, 80)] == ["cuda.conv2d_mma"]
    check(graph, 80)


def test_knobs_that_do_not_fit_are_refused():
    (kernel,) = planned(aligned_conv(np.random.default_rng(0)), 80)
    with pytest.raises(RelayqError, match="do not go together"):
        kernel.tensors({name: max(values) for name, values in kernel.space().items()})
