"""Attention's kernels against the NumPy reference, and a stream on CUDA."""

import numpy as np
import pytest
import tvm
from decoders import decoder, exact_logits, tokens
from gpus import check, runnable
from graphs import assert_close
from onnx_models import relative_error

import relayq
from relayq.graph import Graph
from relayq.graph import build as b
from relayq.graph.attention import Attention, attend, in_primitives
from relayq.graph.ops import evaluate
from relayq.kernels.cpu.isa import machine_for
from relayq.kernels.jit import compile_graph, native_target

# Samples, tokens, past, heads, groups, depth, depth of values, the cache's type.
CASES = [
    (1, 1, 130, 9, 3, 64, 64, "float16"),
    (2, 7, 60, 4, 4, 10, 21, "float32"),
    (1, 20, 0, 8, 1, 32, 80, "float16"),
]


def attention(samples, new, past, heads, groups, depth, value_depth, stored):
    """The graph, and inputs in which later tokens are hidden, and so are all from the very first row."""
    shapes = [(samples, new, heads, depth), *((samples, new, groups, n) for n in (depth, value_depth))]
    shapes += [(samples, 1, new, past + new), *((samples, groups, past, n) for n in (depth, value_depth))]
    inputs, rng = [b.placeholder(f"x{i}", x) for i, x in enumerate(shapes)], np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, "float32") for shape in shapes]
    arrays[3][..., np.arange(past + new) > np.arange(past, past + new)[:, None]] = -np.inf
    arrays[3][0, 0, : new > 1] = -np.inf
    return Graph(tuple(inputs), (attend(inputs, Attention(0.3, True, stored)),)), arrays


@pytest.mark.hostless
@pytest.mark.parametrize("case", CASES)
def test_the_primitives_agree_with_the_reference(case):
    graph, arrays = attention(*case)
    plain = graph.with_outputs([in_primitives(graph.outputs[0])])
    assert_close(evaluate(plain, *arrays)[0], evaluate(graph, *arrays)[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cpu", "case"), [*(("", x) for x in CASES), ("haswell", CASES[2]), ("x86-64", CASES[0])]
)
def test_cpu(cpu, case):
    target = tvm.target.Target({"kind": "llvm", "mcpu": cpu}) if cpu else native_target()
    if not tvm.target.codegen.target_has_features(list(machine_for(target).isa.features), native_target()):
        pytest.skip(f"this CPU cannot run code for {cpu}")
    graph, arrays = attention(*case)
    assert_close(compile_graph(graph, target=target)(*arrays)[0], evaluate(graph, *arrays)[0])


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.parametrize("case", CASES[:2])
def test_cuda(case):
    graph, arrays = attention(*case)
    check(graph, 80, arrays)


@pytest.mark.cuda
@pytest.mark.slow
def test_a_stream_on_cuda():
    model, ids = decoder(heads=2, groups=1, layers=1), tokens(1, 68)
    expected, stream = (
        exact_logits(model, ids),
        relayq.build(relayq.from_onnx(model), runnable(80)).model.stream(),
    )
    assert relative_error(stream(ids[:, :66]), expected[:, 65:66]) < 2e-5
    assert relative_error(stream.copy()(ids[:, 66:], all_positions=True), expected[:, 66:]) < 2e-5
