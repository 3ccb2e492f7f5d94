"""The kernels for compressed weights against the NumPy reference, on every instruction set and on CUDA."""

import numpy as np
import pytest
import tvm
from gpus import runnable
from graphs import assert_close, graph_of, random_inputs
from packed_graphs import LOOKUPS, PRODUCTS, lookup, product, random_packed

from relayq import hosts
from relayq.errors import RelayqError
from relayq.graph import build as b
from relayq.graph.ops import evaluate
from relayq.graph.packed import Packed, Packing
from relayq.kernels import tir
from relayq.kernels.cpu.isa import Cpu, machine_for
from relayq.kernels.jit import compile_graph, compile_kernel, native_target
from relayq.kernels.kernel import Kernel
from relayq.quantizer.compress.guard import Arithmetic

CASES = [(product, case) for case in PRODUCTS] + [(lookup, case) for case in LOOKUPS]
# CPUs round the data to 16 bits.
TOLERANCE = 1e-4


def cases(*quick):
    return [pytest.param(*case, marks=[pytest.mark.slow] * (i not in quick)) for i, case in enumerate(CASES)]


def check(graph, target=None, inputs=None, tolerance=TOLERANCE):
    """Returns the node of the last kernel."""
    inputs = inputs or random_inputs(np.random.default_rng(1), graph)
    compiled = compile_graph(graph, target=target)
    assert_close(compiled(*inputs)[0], evaluate(graph, *inputs)[0], tolerance)
    return compiled.graph.outputs[0]


def run(node, kernel, knobs, arrays):
    given = iter(arrays)
    operands = [tir.to_device(x.value if x.is_const else next(given), tvm.cpu()) for x in node.inputs]
    result = tir.empty(node.shape, node.dtype, tvm.cpu())
    compile_kernel(kernel, native_target(), knobs)(*operands, result)
    return result.numpy()


@pytest.mark.parametrize(("make", "case"), cases(0, 1, 8))
def test_cpu(make, case):
    kernel = check(make(np.random.default_rng(0), *case)).attrs["kernel"]
    if make is product:
        assert kernel.name == ("cpu.packed_gemv" if case[0][-1] == 1 else "cpu.packed_gemm")


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.parametrize(("make", "case"), [CASES[i] for i in (0, 1, 2, 3, 4, 5, 8, 10)])
def test_cuda(make, case):
    hosts.current()
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_80" if case[1] == 8 else "sm_75"})
    kernel = check(make(np.random.default_rng(0), *case), target, tolerance=2e-6).attrs["kernel"]
    if make is product:
        assert (kernel.name == "cuda.packed_gemv") == (case[0][-1] == 1)


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.parametrize("number", [1, 6])
def test_many_tokens_run_on_tensor_cores(number):
    kernel = check(product(np.random.default_rng(0), *PRODUCTS[number]), runnable(80), tolerance=5e-4).attrs[
        "kernel"
    ]
    assert (kernel.name, kernel.space()["mma"]) == ("cuda.packed_mma", (1,))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cpu", "number"), [("", 0), ("", 1), ("", 4), ("", 6), ("haswell", 6), ("x86-64", 1)]
)
def test_data_in_8_bits(cpu, number):
    """On whole numbers with 127 in every run, rounding changes nothing."""
    target = tvm.target.Target({"kind": "llvm", "mcpu": cpu}) if cpu else native_target()
    if not tvm.target.codegen.target_has_features(list(machine_for(target).isa.features), native_target()):
        pytest.skip(f"this CPU cannot run code for {cpu}")
    rng = np.random.default_rng(0)
    graph = Arithmetic(data_bits=8).applied(product(rng, *PRODUCTS[number]))
    x, residual = random_inputs(rng, graph)
    check(graph, target, [x, residual], tolerance=0.01)
    x = rng.integers(-127, 128, x.shape).astype("float32")
    x[..., ::8] = -127
    check(graph, target, [x, residual], tolerance=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("cpu", ["x86-64", "haswell", "alderlake", "skylake-avx512"])
@pytest.mark.parametrize("number", [0, 3, 8])
def test_other_instruction_sets(cpu, number):
    target = tvm.target.Target({"kind": "llvm", "mcpu": cpu})
    if not tvm.target.codegen.target_has_features(list(machine_for(target).isa.features), native_target()):
        pytest.skip(f"this CPU cannot run code for {cpu}")
    make, case = CASES[number]
    check(make(np.random.default_rng(0), *case), target)


@pytest.mark.slow
def test_knobs_change_no_result_and_the_portable_code_agrees():
    rng = np.random.default_rng(0)
    graph = product(rng, (11,), 4, 70, 264, 64)
    node, inputs = check(graph), random_inputs(rng, graph)
    kernel = node.attrs["kernel"]
    expected, tried = run(node, kernel, None, inputs), 0
    while tried < 4:
        knobs = {name: int(rng.choice(values)) for name, values in kernel.space().items()}
        try:
            np.testing.assert_array_equal(run(node, kernel, knobs, inputs), expected)
        except RelayqError:
            continue
        tried += 1
    portable = Kernel(kernel.name, kernel.layer, Cpu("portable"))
    assert_close(run(node, portable, None, inputs), expected)


def test_the_largest_codes_and_data_do_not_overflow():
    packing, x = Packing(8, 16, 1024, 1024), b.placeholder("x", (2, 1024))
    arrays = (
        packing.pack_codes(np.full((16, 1024), 255)),
        packing.pack_scales(np.ones((16, 1))),
        packing.pack_zeros(np.zeros((16, 1))),
    )
    graph = graph_of(Packed(packing, tuple(b.const(array[None]) for array in arrays)).matmul(x))
    check(graph, inputs=[np.float32([[1], [-1]]).repeat(1024, axis=1)])


def test_each_row_keeps_its_own_precision_and_its_own_nans():
    rng = np.random.default_rng(0)
    graph = graph_of(random_packed(rng, 4, 16, 64, 32).matmul(b.placeholder("x", (5, 64))))
    x = (rng.standard_normal((5, 64)) * [[1e-20], [1e20], [0], [1], [1]]).astype("float32")
    x[3, 7], x[4, 40] = np.nan, np.inf
    (found,), (expected,) = compile_graph(graph)(x), evaluate(graph, x)
    for row in range(3):
        assert_close(found[row], expected[row], TOLERANCE)
    assert not np.isfinite(found[3:]).any()
