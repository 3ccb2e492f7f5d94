"""CUDA through each host: building with no GPU, stock builds, and what `relayq.load` adds."""

import ctypes
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import emulator
import numpy as np
import pytest
import stock
import tvm
from gpus import counted, cuobjdump, fatbin_in, machine_code, only_emulated, runnable, slow_calls, target
from graphs import conv, graph_of

import relayq
from relayq.errors import RelayqError
from relayq.graph import build as b
from relayq.kernels import tir
from relayq.library import Library
from relayq.runtime import installed
from relayq.runtime.cuda import loader, native, toolkit

pytestmark = pytest.mark.cuda

TESTS = Path(__file__).parent.parent


@only_emulated
@pytest.mark.slow
def test_a_module_built_with_no_gpu_runs_under_emulate(tmp_path):
    variables = emulator.original_environment()
    variables["PYTHONPATH"] = os.pathsep.join([str(TESTS), *filter(None, [variables.get("PYTHONPATH")])])
    script = [sys.executable, TESTS / "cuda/stock_script.py"]
    built = subprocess.run(
        [*script, "build", tmp_path], env=variables, stdout=subprocess.PIPE, text=True, check=True
    )
    assert built.stdout.strip() == "no GPU" or emulator.has_gpu()
    code = machine_code(tmp_path / "model.so")
    assert any(opcode.startswith(("IDP.4A", "IMMA")) for kernel in code.values() for _, opcode, _ in kernel)
    assert emulator.has_gpu() or "sm_90.cubin" in cuobjdump("-lelf", fatbin_in(tmp_path / "model.so"))

    subprocess.run([sys.executable, TESTS / "emulate", *script, "run", tmp_path], env=variables, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "cuda.npy"), np.load(tmp_path / "cpu.npy"))


@pytest.mark.slow
@pytest.mark.parametrize("opt_level", [0, 1, 2, 3] if stock.RELAY else [0])
def test_unaligned_channels_at_every_opt_level(opt_level, capfd):
    weights, x = stock.Weights(), stock.var("x", (1, 3, 8, 8))
    image = weights.normal(1, 3, 8, 8)
    mod = stock.module([x], weights.conv(x, 3, 126, dilation=(2, 2)))
    quantized = relayq.quantize(mod, dataset=[image])
    capfd.readouterr()
    with warnings.catch_warnings(action="error"):
        (found,) = stock.run(quantized, image, target=runnable(75), opt_level=opt_level)
    assert capfd.readouterr().err == ""
    assert stock.relative_error(found, stock.run(mod, image)[0]) < 0.02


def test_no_dp4a_in_the_source_below_sm_61():
    graph = graph_of(conv(np.random.default_rng(0), b.placeholder("x", (1, 4, 4, 8), "uint8"), 8, (1, 1)))
    for arch in (60, 61):
        (kernel,) = (node.attrs["kernel"] for node in relayq.kernels.plan(graph, target(arch)).outputs)
        assert ("dp4a" in str(kernel.tensors()[-1].op.body)) == (arch == 61)


def test_missing_tools_are_named(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RelayqError, match="needs.* cmake"):
        native.libraries(None)
    monkeypatch.setattr(toolkit, "find_nvcc", lambda: None)
    with pytest.raises(RelayqError, match="needs nvcc"):
        toolkit.compile_kernels("", ["sm_75"])


def test_an_architecture_that_nvcc_lacks_is_named():
    with pytest.raises(RelayqError, match="cannot compile for sm_13"):
        toolkit.compile_kernels("", ["sm_13"])


@pytest.mark.relay
def test_the_plugin_refuses_another_tvm(monkeypatch):
    monkeypatch.setattr(installed, "tvm_script", lambda path: {"__version__": "0.18.0"})
    with pytest.raises(RelayqError, match="0.18.0.*USE_CUDA"):
        loader.plugin_folder()


@pytest.mark.slow
@pytest.mark.hostless
def test_concurrent_builds_share_one_result(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with ThreadPoolExecutor(3) as pool:
        (folder,) = set(pool.map(native.libraries, [None] * 3))
    assert [path.name for path in folder.iterdir()] == ["libno_driver.so"]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Two launches with a tensor between them: x -> x - sum(x^2), with the sum down each column."""
    x, path = b.placeholder("x", (1, 6, 8)), tmp_path_factory.mktemp("cuda") / "model.so"
    Library(graph_of(b.sub(x, b.reduce("sum", b.mul(x, x), [1]))), runnable(75)).export_library(path)
    return path


def expected_for(x):
    return x - (x * x).sum(1, keepdims=True)


def whole_numbers(seed):
    return np.random.default_rng(seed).integers(-9, 9, (1, 6, 8)).astype("float32")


def test_replays_see_new_inputs_and_keep_models_apart(exported):
    models = [relayq.load(exported) for _ in range(2)]
    results = [models[seed % 2](whole_numbers(seed)) for seed in range(4)]
    with ThreadPoolExecutor(1) as pool:
        results.append(pool.submit(models[0], whole_numbers(4)).result())
    for seed, result in enumerate(results):
        np.testing.assert_array_equal(result, expected_for(whole_numbers(seed)))


@only_emulated
def test_a_call_is_one_graph_launch(exported):
    model = relayq.load(exported)
    model(whole_numbers(0))
    launches = counted(lambda: model(whole_numbers(1)))
    assert [launch["replayed"] for launch in launches] == [1, 1, 1]


def test_gpu_tensors_go_in_and_out_through_dlpack(exported):
    model, x = relayq.load(exported), whole_numbers(0)
    once = model(tir.to_device(x, tvm.cuda()))
    twice = model(once)
    assert once.__dlpack_device__() == (2, 0)
    np.testing.assert_array_equal(read(once), expected_for(x))
    np.testing.assert_array_equal(read(twice), expected_for(expected_for(x)))
    with pytest.raises(RelayqError, match="must have shape"):
        model(tir.to_device(x[0], tvm.cuda()))
    with pytest.raises(RelayqError, match="must be float32"):
        model(tir.to_device(x.astype("int32"), tvm.cuda()))


def read(tensor):
    return (tvm.nd.from_dlpack if stock.RELAY else tvm.runtime.from_dlpack)(tensor).numpy()


@only_emulated
def test_steady_calls_allocate_nothing_and_wait_only_for_the_host(exported):
    model, x = relayq.load(exported), whole_numbers(0)
    on_gpu = tir.to_device(x, tvm.cuda())
    model(x), model(on_gpu)
    assert slow_calls(lambda: all(model(on_gpu) for _ in range(1000))) == {}
    assert slow_calls(lambda: [model(x) for _ in range(3)]) == {"wait": 3}


def test_a_result_keeps_its_memory_while_another_library_has_it(exported):
    model, take = relayq.load(exported), tvm.nd.from_dlpack if stock.RELAY else tvm.runtime.from_dlpack
    taken = [take(model(tir.to_device(whole_numbers(seed), tvm.cuda()))) for seed in range(3)]
    del model
    for seed, tensor in enumerate(taken):
        np.testing.assert_array_equal(tensor.numpy(), expected_for(whole_numbers(seed)))


def test_calls_run_on_the_callers_stream(exported):
    model, x, stream = relayq.load(exported), whole_numbers(0), ctypes.c_void_p()
    with toolkit.on_gpu(0):
        toolkit.call_driver("cuStreamCreate", ctypes.byref(stream), 1)
    with relayq.cuda_stream(stream.value):
        on_host, on_gpu = model(x), model(tir.to_device(x, tvm.cuda()))
    np.testing.assert_array_equal(on_host, expected_for(x))
    np.testing.assert_array_equal(read(model(on_gpu)), expected_for(on_host))
    with pytest.raises(RelayqError, match="not a CUDA stream"), relayq.cuda_stream("main"):
        model(x)


@only_emulated
def test_a_module_runs_on_any_gpu(exported):
    model, x = relayq.load(exported, gpu=1), whole_numbers(0)
    result = model(tir.to_device(x, tvm.cuda(1)))
    assert result.__dlpack_device__() == (2, 1)
    np.testing.assert_array_equal(read(result), expected_for(x))
    with pytest.raises(RelayqError, match="on GPU 0"):
        model(tir.to_device(x, tvm.cuda(0)))
    with pytest.raises(RelayqError, match="no GPU 2"):
        relayq.load(exported, gpu=2)


def test_a_module_may_be_loaded_again_as_its_first_load_goes(exported):
    for seed in range(3):
        model = relayq.load(exported)
        np.testing.assert_array_equal(model(whole_numbers(seed)), expected_for(whole_numbers(seed)))


def test_first_calls_from_several_threads_all_record_graphs(exported):
    models = [relayq.load(exported) for _ in range(8)]
    with ThreadPoolExecutor(len(models)) as pool:
        results = list(pool.map(lambda seed: models[seed](whole_numbers(seed)), range(len(models))))
    for seed, result in enumerate(results):
        np.testing.assert_array_equal(result, expected_for(whole_numbers(seed)))
    assert all(
        launch["replayed"] for launch in counted(lambda: [model(whole_numbers(0)) for model in models])
    )


@only_emulated
def test_the_callers_gpu_stays_current(exported):
    other, current = ctypes.c_void_p(2), ctypes.c_void_p()
    toolkit.call_driver("cuCtxSetCurrent", other)
    relayq.load(exported)(whole_numbers(0))
    toolkit.call_driver("cuCtxGetCurrent", ctypes.byref(current))
    toolkit.call_driver("cuCtxSetCurrent", None)
    assert current.value == other.value
