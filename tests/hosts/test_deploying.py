"""Each way in which stock TVM deploys a module, and modules for other CPUs than this one."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import stock
import tvm
from elftools.elf.elffile import ELFFile
from onnx_models import Net, random_feeds, relative_error, run_onnxruntime

import relayq
from relayq import RelayqError, system
from relayq.hosts import target as targets
from relayq.hosts.linkers import cross_compiler

on_x86 = pytest.mark.skipif(system.architecture() != "x86_64", reason="it builds for x86 and runs that")


def needs(program):
    if not shutil.which(program):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"this test needs {program}")


def residual_network():
    """With a projection shortcut, and large enough for threads. Its two outputs depend on one another."""
    net = Net()
    x = net.Relu(net.conv(net.input(1, 3, 24, 24), 3, 32, 3, 3, pads=[1] * 4))
    y = net.conv(
        net.Relu(net.conv(x, 32, 32, 3, 3, pads=[1] * 4, strides=[2, 2])), 32, 32, 3, 3, pads=[1] * 4
    )
    x = net.Relu(net.Add(y, net.conv(x, 32, 32, 1, 1, strides=[2, 2])))
    logits = net.dense(net.Flatten(net.GlobalAveragePool(x)), 32, 10)
    return net.model(net.Softmax(logits), logits)


MODEL = residual_network()
FEEDS = random_feeds(MODEL, 8)
IMAGE = FEEDS[0]["x0"]


def quantized(**options):
    with relayq.qconfig(guard=False, **options):
        return relayq.quantize(relayq.from_onnx(MODEL), dataset=FEEDS)


@pytest.fixture(scope="module")
def qmod():
    return quantized()


def assert_right(outputs):
    for found, expected in zip(outputs, run_onnxruntime(MODEL, FEEDS[0]), strict=True):
        assert relative_error(found, expected) < 0.02


@pytest.mark.relay
def test_the_aot_executor(qmod, tmp_path):
    with tvm.transform.PassContext(opt_level=3):
        library = stock.ir.build(qmod, targets.parse("cpu"), executor=stock.ir.backend.Executor("aot"))
    library.export_library(tmp_path / "aot.so")
    found = relayq.load(tmp_path / "aot.so")(IMAGE)
    assert_right(found)
    np.testing.assert_array_equal(found[1], relayq.build(qmod)(IMAGE)[1])


@pytest.mark.slow
def test_a_fully_integral_residual_network_runs_on_the_vm_and_in_stages():
    parts = quantized(partition_conversions="fully_integral")
    values = [IMAGE]
    for name in ("quantize_inputs", "quantized_main", "dequantize_outputs"):
        values = stock.run(tvm.IRModule({"main": parts[name].with_attr("global_symbol", "main")}), *values)
    assert_right(values)
    assert_right(stock.run_on_vm(parts, IMAGE))


@pytest.mark.relay
@pytest.mark.slow
@on_x86
def test_stock_tvm_quantizes_and_builds_beside_relayq_with_no_special_context():
    mod, params = stock.ir.frontend.from_onnx(MODEL)
    with stock.ir.quantize.qconfig(global_scale=8.0):
        theirs = stock.ir.quantize.quantize(mod, params)
    stock.build(theirs, "llvm -mcpu=cascadelake")
    (_, found), (_, expected) = (
        stock.run(theirs, IMAGE, target=targets.parse("cpu")),
        run_onnxruntime(MODEL, FEEDS[0]),
    )
    assert relative_error(found, expected) < 0.2

    x = stock.var("x", (1, 8, 8, 8))
    resized = stock.ir.image.resize2d(x, (13, 13), method="cubic")  # TVM hoists floats out of its loops.
    ones = np.ones((1, 8, 8, 8), "float32")
    np.testing.assert_allclose(stock.run(stock.module([x], resized), ones)[0], 1, 1e-5)


BARE_RUNTIME = """
import sys, importlib, pathlib, numpy
from relayq.runtime import installed
runtime = importlib.import_module(f"relayq.runtime.{installed.host_name()}_executor")
executor = runtime.open_library(pathlib.Path(sys.argv[1]), "cpu", False)
executor.set_inputs([numpy.load("image.npy")])
try:
    executor.run()
except (RuntimeError, ValueError) as error:
    sys.exit(str(error))
numpy.save("logits.npy", executor.read(executor.results()[1]))
"""


def run_on(cpu, module):
    """With none of `load`'s checks, on an emulated CPU. Returns the logits, or the error."""
    needs("qemu-x86_64")
    np.save(module.with_name("image.npy"), IMAGE)
    command = ["qemu-x86_64", "-cpu", cpu, sys.executable, "-c", BARE_RUNTIME, module]
    done = subprocess.run(command, cwd=module.parent, capture_output=True, text=True, check=False)
    assert done.returncode in (0, 1), f"signal {-done.returncode}: {done.stderr}"
    return done.stderr if done.returncode else np.load(module.with_name("logits.npy"))


@pytest.mark.slow
@on_x86
def test_one_module_for_several_generations(qmod, tmp_path):
    relayq.build(qmod, "cpu:haswell, cascadelake").export_library(tmp_path / "both.so")
    model, alone = relayq.load(tmp_path / "both.so"), relayq.build(qmod, "cpu:haswell")(IMAGE)[1]
    assert_right(model(IMAGE))
    assert sum(bool(kernel.layer) for kernel in model.time_kernels(1)) == len(relayq.layers(qmod))
    np.testing.assert_array_equal(run_on("Haswell", tmp_path / "both.so"), alone)
    assert "lacks some of the instructions" in run_on("IvyBridge", tmp_path / "both.so")


@pytest.mark.slow
@on_x86
def test_generations_with_one_layout_share_their_weights(qmod, tmp_path):
    def constants(target):
        kernels = relayq.build(qmod, target).manifest.kernels.values()
        return sum(
            np.prod(shape) for kernel in kernels for shape, _, is_const in kernel["arguments"] if is_const
        )

    assert constants("cpu:cascadelake,znver4") == constants("cpu:cascadelake")


@pytest.mark.slow
@on_x86
def test_a_stock_build_on_too_old_a_cpu_is_an_error(qmod, tmp_path):
    stock.build(qmod, targets.parse("cpu:cascadelake")).export_library(str(tmp_path / "new.so"))
    for cpu in ("Haswell", "IvyBridge"):
        assert "avx512_vnni" in run_on(cpu, tmp_path / "new.so")


@pytest.mark.parametrize("target", ["cpu:haswell,cortex-a76", "cpu:cortex-a7,cortex-a9"])
def test_generations_are_of_one_family(target):
    with pytest.raises(RelayqError, match="all be x86-64"):
        targets.parse_all(target)


@pytest.mark.slow
@on_x86
@pytest.mark.parametrize(
    ("target", "compiler", "machine"),
    [
        ("cpu:cortex-a7", "arm-linux-gnueabihf-gcc", "EM_ARM"),
        (
            {"kind": "llvm", "mtriple": "armv7l-linux-gnueabihf", "mattr": ["+neon"]},
            "arm-linux-gnueabihf-gcc",
            "EM_ARM",
        ),
        ("cpu:cortex-a53,cortex-a76", "aarch64-linux-gnu-gcc", "EM_AARCH64"),
    ],
)
def test_cross_builds_are_for_the_cpu_that_was_named(qmod, target, compiler, machine, tmp_path):
    needs(compiler)
    relayq.build(qmod, target).export_library(tmp_path / "arm.so")
    with (tmp_path / "arm.so").open("rb") as file:
        assert ELFFile(file)["e_machine"] == machine


def test_android_is_linked_with_the_ndk(tmp_path, monkeypatch):
    monkeypatch.delenv("TVM_NDK_CC", raising=False)
    monkeypatch.setenv("ANDROID_NDK_HOME", str(tmp_path))
    with pytest.raises(RelayqError, match="NDK's aarch64-linux-android24-clang"):
        cross_compiler("arm64-linux-android")
    compiler = tmp_path / "toolchains/llvm/prebuilt/linux-x86_64/bin/armv7a-linux-androideabi29-clang++"
    compiler.parent.mkdir(parents=True)
    compiler.touch()
    assert cross_compiler("armv7a-linux-androideabi29") == str(compiler)
