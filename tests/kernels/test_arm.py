"""The Arm kernels, cross-compiled and run under qemu-user."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tvm
from graphs import assert_close, graph_of, mobile_block, random_conv, random_inputs

from relayq.graph import build as b
from relayq.graph import compose as c
from relayq.graph.ops import evaluate
from relayq.hosts import target as targets
from relayq.kernels import plan, tir
from relayq.kernels.jit import compile_graph

pytestmark = [pytest.mark.relay, pytest.mark.slow]

FAMILIES = {"aarch64": "aarch64-linux-gnu", "arm": "arm-linux-gnueabihf"}


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    """A folder with the program that calls a kernel, for each family."""
    folder, root = tmp_path_factory.mktemp("arm"), Path(tvm.__file__).parent
    headers = [f"-I{root / each}" for each in ("include", "3rdparty/dlpack/include")]
    for family, prefix in FAMILIES.items():
        if not (shutil.which(f"{prefix}-gcc") and shutil.which(f"qemu-{family}")):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(
                f"the Arm tests need {prefix}-gcc and qemu-user"
            )
        source = Path(__file__).with_name("run_kernel.c")
        subprocess.run([f"{prefix}-gcc", *headers, source, "-rdynamic", "-o", folder / family], check=True)
    return folder


def encoded(array):
    header = ["iuf".index(array.dtype.kind), 8 * array.itemsize, array.ndim, array.nbytes, *array.shape]
    return np.array(header, "int64").tobytes() + array.tobytes()


def run_on_arm(graph, inputs, cpu, runner, folder, emulated=None):
    """The results, and the assembly that made them."""
    target = targets.parse(f"cpu:{cpu}")
    family = "aarch64" if targets.triple(target).startswith("aarch64") else "arm"
    planned = plan(graph, target)
    names = {node: f"relayq_cpu_{i}" for i, node in enumerate(planned.nodes) if node.op == "kernel"}
    module = tir.build_module({name: node.attrs["kernel"].tensors() for node, name in names.items()}, target)
    module.export_library(folder / "arm.so", cc=f"{FAMILIES[family]}-gcc", options=["-lm"])
    values = dict(zip(planned.inputs, inputs, strict=True))
    values.update((node, node.value) for node in planned.nodes if node.is_const)
    for node, name in names.items():
        arrays = [*(values[source] for source in node.inputs), np.zeros(node.shape, node.dtype)]
        command = [
            f"qemu-{family}",
            "-cpu",
            emulated or cpu,
            "-L",
            f"/usr/{FAMILIES[family]}",
            runner / family,
        ]
        command += [folder / "arm.so", name]
        given = np.int64(len(arrays)).tobytes() + b"".join(map(encoded, arrays))
        result = subprocess.run(command, input=given, stdout=subprocess.PIPE, check=True).stdout
        values[node] = np.frombuffer(result, node.dtype).reshape(node.shape)
    return [values[node] for node in planned.outputs], module.get_source("asm")


@pytest.mark.parametrize(
    ("cpu", "has_dot"), [("cortex-a76", True), ("cortex-a53", False), ("cortex-a7", False)]
)
def test_arm_agrees_with_this_cpu_to_the_bit(cpu, has_dot, runner, tmp_path):
    rng = np.random.default_rng(0)
    graph = mobile_block(rng)
    inputs = random_inputs(rng, graph)
    found, assembly = run_on_arm(graph, inputs, cpu, runner, tmp_path)
    np.testing.assert_array_equal(found[0], compile_graph(graph)(*inputs)[0])
    assert ("\tsdot" in assembly) == has_dot


def test_arm_matches_the_reference(runner, tmp_path):
    rng = np.random.default_rng(0)
    convs = [random_conv(rng, depthwise=i % 3 == 0).outputs[0] for i in range(6)]
    graph = graph_of(*convs, c.softmax(b.placeholder("rows", (5, 23))))
    inputs = random_inputs(rng, graph)
    found, _ = run_on_arm(graph, inputs, "cortex-a76", runner, tmp_path)
    for result, expected in zip(found, evaluate(graph, *inputs), strict=True):
        assert_close(result, expected)


def test_a_core_without_dot_products_refuses_them(runner, tmp_path, capfd):
    graph = mobile_block(rng := np.random.default_rng(0))
    with pytest.raises(subprocess.CalledProcessError) as failure:
        run_on_arm(graph, random_inputs(rng, graph), "cortex-a76", runner, tmp_path, emulated="cortex-a53")
    assert failure.value.returncode == 1 and "asimddp" in capfd.readouterr().err
