"""Every CPU generator against the NumPy reference."""

import numpy as np
import pytest
import tvm
from chains import random_chain
from graphs import assert_close, conv, graph_of, mobile_block, random_array, random_conv, random_inputs

from relayq.errors import RelayqError
from relayq.graph import Window
from relayq.graph import build as b
from relayq.graph import compose as c
from relayq.graph.ops import evaluate
from relayq.kernels import plan
from relayq.kernels.jit import compile_graph, compile_kernel, native_target

CPUS = {
    "x86-64": "sse2",
    "haswell": "avx2",
    "alderlake": "avx_vnni",
    "skylake-avx512": "avx512",
    "cascadelake": "avx512_vnni",
}


def target_for(cpu):
    target = tvm.target.Target({"kind": "llvm", "mcpu": cpu})
    features = (
        plan(graph_of(b.add(b.placeholder("x", [1]), 1)), target)
        .outputs[0]
        .attrs["kernel"]
        .machine.isa.features
    )
    if not tvm.target.codegen.target_has_features(list(features), native_target()):
        pytest.skip(f"this CPU cannot run code for {cpu}")
    return target


def check(graph, seed=0, target=None, inputs=None):
    inputs = inputs or random_inputs(np.random.default_rng(seed), graph)
    compiled = compile_graph(graph, target=target)
    for found, expected in zip(compiled(*inputs), evaluate(graph, *inputs), strict=True):
        assert_close(found, expected)
    return [node.attrs["kernel"] for node in compiled.graph.nodes if node.op == "kernel"]


def seeds(quick, total):
    return [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= quick)) for seed in range(total)]


@pytest.mark.parametrize("seed", seeds(6, 40))
def test_random_conv(seed):
    check(random_conv(np.random.default_rng(seed)))


@pytest.mark.parametrize("seed", seeds(2, 16))
def test_random_conv_without_a_byte_dot_product(seed):
    check(random_conv(np.random.default_rng(200 + seed)), target=target_for(("haswell", "x86-64")[seed % 2]))


@pytest.mark.parametrize("seed", seeds(3, 24))
def test_random_chains(seed):
    check(random_chain(np.random.default_rng(seed)), target=target_for("haswell") if seed % 3 == 2 else None)


@pytest.mark.parametrize("seed", seeds(2, 16))
def test_narrow_groups(seed):
    rng = np.random.default_rng(seed)
    groups, depth, filters = (int(rng.choice(n)) for n in ([2, 5, 8, 19], [1, 2, 4, 6, 8], [2, 4, 8]))
    x = b.placeholder("x", (1, 6, 7, groups * depth), ("uint8", "int8", "float32")[seed % 3])
    graph = graph_of(conv(rng, x, groups * filters, (3, 3), groups, padding=[(1, 1)] * 2))
    check(graph, target=target_for("haswell") if seed % 4 == 3 else None)


@pytest.mark.parametrize("seed", seeds(3, 20))
def test_random_depthwise(seed):
    check(random_conv(np.random.default_rng(seed), depthwise=True))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_knobs_never_change_a_result(seed):
    rng = np.random.default_rng(100 + seed)
    graph = random_conv(rng, depthwise=seed % 3 == 0)
    inputs, compiled = random_inputs(rng, graph), compile_graph(graph)
    (expected,), node = compiled(*inputs), compiled.graph.outputs[0]
    kernel = node.attrs["kernel"]
    while True:
        knobs = {name: int(rng.choice(values)) for name, values in kernel.space().items()}
        try:
            compiled.functions[node] = compile_kernel(kernel, native_target(), knobs)
            break
        except RelayqError:
            continue
    np.testing.assert_array_equal(compiled(*inputs)[0], expected)


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("dtype", ["uint8", pytest.param("int8", marks=pytest.mark.slow)])
def test_extreme_products_are_exact(cpu, dtype):
    """255 * -128 twice overflows 16 bits."""
    x = b.placeholder("x", (1, 4, 4, 20), dtype)
    dense = [b.conv(x, b.const(np.full((n, 1, 1, 20), -128, "int8")), Window.of([1, 1])) for n in (5, 40)]
    depthwise = b.conv(x, b.const(np.full((20, 3, 3, 1), -128, "int8")), Window.of([3, 3]), 20)
    extreme = np.full(x.shape, 255 if dtype == "uint8" else -128, dtype)
    kernels = check(graph_of(*dense, depthwise), target=target_for(cpu), inputs=[extreme])
    assert {kernel.machine.name for kernel in kernels} == {CPUS[cpu]}


@pytest.mark.parametrize(
    ("cpu", "shape", "dtype"),
    [
        ("cascadelake", (1, 40, 39, 94), "uint8"),
        pytest.param("haswell", (2, 9, 14, 32), "int8", marks=pytest.mark.slow),
        pytest.param("skylake-avx512", (1, 24, 24, 96), "uint8", marks=pytest.mark.slow),
    ],
)
def test_winograd_is_exact(cpu, shape, dtype):
    """Half the image and some filters are at their limits, so that the transformed sums wrap around."""
    rng = np.random.default_rng(0)
    x, weights = random_array(rng, shape, dtype), random_array(rng, (48, 3, 3, shape[-1]), "int8")
    x[:, : shape[1] // 2], weights[:2], weights[2] = np.iinfo(dtype).max, -128, 127
    window = Window.of((3, 3), padding=[(1, 1), (0, 2)])
    graph = graph_of(b.conv(b.placeholder("x", shape, dtype), b.const(weights), window, fill=3))
    assert check(graph, target=target_for(cpu), inputs=[x])[-1].name == "cpu.conv_winograd"


@pytest.mark.slow
def test_winograd_on_filters_that_end_in_part_of_a_vector():
    rng = np.random.default_rng(0)
    graph = graph_of(conv(rng, b.placeholder("x", (1, 24, 24, 64), "uint8"), 27, (3, 3)))
    assert check(graph, target=target_for("haswell"))[-1].name == "cpu.conv_winograd"


def test_winograd_declines_sums_that_it_cannot_recover():
    x, weights = b.placeholder("x", (1, 30, 30, 128), "uint8"), np.full((64, 3, 3, 128), 127, "int8")
    for scale, name in ((1, "cpu.conv_int8"), (2, "cpu.conv_winograd")):
        graph = graph_of(b.conv(x, b.const(weights // scale), Window.of((3, 3))))
        planned = plan(graph, tvm.target.Target({"kind": "llvm", "mcpu": "haswell"}))
        assert planned.outputs[0].attrs["kernel"].name == name


@pytest.mark.slow
@pytest.mark.parametrize("cpu", CPUS)
def test_instruction_sets_agree_to_the_bit(cpu):
    rng = np.random.default_rng(0)
    graph = mobile_block(rng)
    inputs = random_inputs(rng, graph)
    found, expected = compile_graph(graph, target=target_for(cpu))(*inputs), compile_graph(graph)(*inputs)
    np.testing.assert_array_equal(found[0], expected[0])


@pytest.mark.parametrize(
    ("dtype", "groups", "filters"),
    [("uint8", 20, 20), ("int8", 2, 10), ("float32", 1, 19), ("uint8", 10, 20)],
)
def test_weights_that_arrive_at_run_time_are_packed_by_kernels(dtype, groups, filters):
    x = b.placeholder("x", (1, 6, 5, 20), dtype)
    weights = b.placeholder("w", (filters, 3, 3, 20 // groups), dtype.replace("uint8", "int8"))
    check(graph_of(b.conv(x, weights, Window.of((3, 3), padding=[(1, 1)] * 2), groups)))


def test_one_kernel_a_layer_and_no_padded_copies():
    planned = plan(
        mobile_block(np.random.default_rng(0)), tvm.target.Target({"kind": "llvm", "mcpu": "cascadelake"})
    )
    names = [node.attrs["kernel"].name for node in planned.nodes if node.op == "kernel"]
    assert names == [
        "cpu.interleave",
        "cpu.conv_int8",
        "cpu.conv_int8",
        "cpu.depthwise_int8",
        "cpu.conv_int8",
    ]


def test_readers_with_different_padding_share_a_tensor():
    rng = np.random.default_rng(0)
    x = b.narrow(b.mul(b.placeholder("x", (2, 1, 9, 8)), 99.0), "uint8")
    weights = [b.const(random_array(rng, (4, *size, 8), "int8")) for size in ((3, 3), (1, 5), (1, 1))]
    paddings = [(1, 1), (1, 1)], [(0, 0), (3, 1)], None
    outputs = [
        b.conv(x, w, Window.of(w.shape[1:3], padding=p), fill=7)
        for w, p in zip(weights, paddings, strict=True)
    ]
    pooled = c.max_pool(x, Window.of((3, 3), padding=[(1, 1)] * 2))
    check(graph_of(*outputs, pooled, b.cast(b.slice_axis(x, 2, None, None, -2), "float32")))


def test_a_frame_between_pixels_of_few_channels():
    x = b.placeholder("x", (2, 20, 1, 3))
    check(graph_of(conv(np.random.default_rng(0), x, 4, (1, 3), padding=[(0, 0), (1, 1)])))


X = b.placeholder("x", (2, 7, 9, 21))
CODES = b.placeholder("codes", X.shape, "uint8")
ROWS = b.placeholder("rows", (3, 5), "int64")
OTHERS = {
    "max pool": lambda: c.max_pool(CODES, Window.of((3, 3), (2, 2), padding=[(1, 1)] * 2), ceil=True),
    "average pool": lambda: c.average_pool(X, Window.of((3, 2), (2, 1), padding=[(1, 1), (0, 1)])),
    "global pool": lambda: c.mean(b.dequantize(CODES, np.linspace(0.1, 1, 21), np.arange(21)), [1, 2]),
    "wide global pool": lambda: c.mean(
        b.dequantize(b.placeholder("u", (2, 60, 40, 56), "uint8"), 0.1), [1, 2]
    ),
    "long global pool": lambda: b.reduce("max", b.placeholder("long", (1, 6000, 24)), [1]),
    "reduce all": lambda: b.reduce("min", X, [0, 1, 2, 3]),
    "softmax": lambda: c.softmax(b.add(X, np.where(np.arange(21) % 5 == 1, -np.inf, 0))),
    "softmax across pixels": lambda: c.softmax(X, 1),
    "layer norm": lambda: b.quantize(c.normalize(b.reshape(b.add(X, 3), (14, -1)), [-1], 1e-5), 0.02, 128),
    "concat channels": lambda: c.relu(b.concat([X, b.mul(X, 2), b.slice_axis(X, 3, 1, 4)], 3)),
    "concat rows": lambda: b.concat([CODES, b.slice_axis(CODES, 1, 2, 4)], 1),
    "pad": lambda: b.pad(X, [(1, 0), (2, 1), (0, 3), (1, 2)], 1.5),
    "transpose": lambda: b.reshape(b.transpose(CODES, (3, 1, 0, 2)), (21, -1)),
    "transposed squares": lambda: b.quantize(
        b.add(b.transpose(b.placeholder("t", (2, 19, 3, 37)), (0, 2, 3, 1)), b.placeholder("r", (3, 37, 19))),
        0.03,
        9,
    ),
    "transposed pieces": lambda: b.concat(
        [c.channels_first(CODES), b.placeholder("p", (2, 21, 7, 3), "uint8")], 3
    ),
    "short rows": lambda: b.sub(b.placeholder("few", (5, 50, 3)), b.placeholder("each", (50, 3))),
    "one long row": lambda: b.mul(b.placeholder("flat", (9000,)), 3),
    "row ranges": lambda: b.div(b.sub(b.reduce("max", X, [-1]), b.reduce("min", X, [-1])), 255),
    "gather rows": lambda: b.mul(b.gather(X, ROWS, 1), 2),
    "gather channels": lambda: b.gather(X, ROWS, 3),
    "matmul": lambda: c.matmul(X, b.transpose(b.mul(X, X), (0, 1, 3, 2))),
    "8-bit matmul": lambda: c.matmul(CODES, b.placeholder("w", (2, 7, 21, 19), "int8")),
    "activations": lambda: b.concat(
        [f(b.mul(X, 9)) for f in (c.silu, c.gelu, c.elu, lambda x: b.elementwise("tanh", x))], 0
    ),
    "scaled gates": lambda: b.quantize(
        b.add(c.gelu(b.mul(X, np.linspace(-3, 4, 21))), b.mul(X, b.elementwise("sigmoid", b.mul(X, 1.7)))),
        0.05,
        9,
    ),
    "huge values saturate": lambda: b.narrow(b.mul(X, 1e20), "int8"),
    "float16": lambda: b.cast(
        b.elementwise("round", b.mul(b.cast(b.placeholder("h", (5, 19), "float16"), "float32"), 9)), "float16"
    ),
    "channel-last image": lambda: b.quantize(b.placeholder("image", (1, 5, 19, 3)), [0.02, 0.03, 0.04], 99),
    "every third": lambda: b.mul(b.slice_axis(X, 3, 1, None, 3), 2),
    "scalar": lambda: b.add(b.placeholder("s", ()), 1),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_layers(name):
    check(graph_of(OTHERS[name]()))
