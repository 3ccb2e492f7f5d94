"""`relayq.load`, on modules exported by relayq and by stock TVM."""

import functools
import lzma
import os
import platform
import shutil
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import stock
from stock import RELAY, op

import relayq
from relayq import RelayqError, hosts, system
from relayq.graph.ops import evaluate

RELEASED = Path(__file__).parents[1] / "released" / "0.1.0"
DRAW = stock.Weights(4)
A, B = DRAW.normal(2, 16), DRAW.normal(2, 4)


@functools.cache
def module():
    a, b = stock.var("a", A.shape), stock.var("input:1", B.shape)
    y = DRAW.dense(a, 16, 4)
    return relayq.prerequisite_optimize(stock.module([a, b], [op.add(y, b), op.tanh(b)]))


def assert_right(results, a=A, b=B):
    assert isinstance(results, tuple)
    for actual, expected in zip(results, evaluate(hosts.current().lift(module()), a, b), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.fixture(scope="module")
def library():
    return relayq.build(module())


@pytest.fixture(scope="module")
def path(library, tmp_path_factory):
    path = tmp_path_factory.mktemp("runtime") / "my modèle.so"
    library.export_library(path)
    return path


@pytest.fixture(scope="module")
def model(path):
    return relayq.load(path)


def test_inputs_go_by_position_or_name_and_results_are_the_callers_own(model):
    assert model.inputs == (("a", (2, 16), "float32"), ("input:1", (2, 4), "float32"))
    first = model(A, B)
    assert_right(model(np.asfortranarray(-A), **{"input:1": B}), a=-A)
    assert_right(model(**{"input:1": B, "a": A}))
    assert_right(first)


@pytest.mark.parametrize(
    ("arrays", "named", "message"),
    [
        ((A,), {}, "'input:1' is missing"),
        ((A, B, B), {}, "takes 2"),
        ((A,), {"b": B}, "no input 'b'"),
        ((A, B), {"a": A}, "both by position and by name"),
        ((A.T, B), {}, r"shape \(2, 16\), not \(16, 2\)"),
        ((A.astype("float64"), B), {}, "float32, not float64"),
    ],
)
def test_wrong_inputs_are_refused(model, arrays, named, message):
    with pytest.raises(RelayqError, match=message):
        model(*arrays, **named)


def test_threads_get_their_own_answers(model):
    with ThreadPoolExecutor(4) as pool:
        for scale, results in enumerate(pool.map(lambda scale: model(A * scale, B), range(40))):
            assert_right(results, a=A * scale)


@pytest.mark.slow
def test_many_calls_leak_nothing(model):
    def resident_after(calls):
        for _ in range(calls):
            model(A, B)
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")

    before = resident_after(1000)
    assert resident_after(100_000) - before < 2**20


def test_each_kernel_is_timed(model, library):
    rows = model.time_kernels(rounds=2)
    assert len(rows) == len(library.manifest.calls)
    assert [(row.layer, row.macs) for row in rows if row.order == 0] == [("dense_0", 2 * 16 * 4)]


@pytest.mark.slow
def test_loading_imports_no_compiler_and_tvm_can_follow(path):
    code = (
        "import sys, numpy, relayq\n"
        "model = relayq.load(sys.argv[1], threads=1)\n"
        "run = lambda: model(*(numpy.ones(x.shape, x.dtype) for x in model.inputs))[1].sum()\n"
        "first = run(); assert 'tvm' not in sys.modules\n"
        "import tvm; tvm.runtime.load_module(sys.argv[1]); assert run() == first"
    )
    subprocess.run([sys.executable, "-c", code, str(path)], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("opt_level", [0, 3])
def test_a_stock_export_loads_and_is_refused_by_a_lesser_cpu(opt_level, tmp_path, monkeypatch):
    built = stock.build(module(), {"kind": "llvm", "mcpu": "nehalem"}, opt_level)
    built.export_library(str(tmp_path / "stock.so"))
    model = relayq.load(tmp_path / "stock.so")
    assert_right(model(A, B))
    with pytest.raises(RelayqError, match="shape"):
        model(B, B)
    monkeypatch.setattr(system, "cpu_flags", lambda: {"ssse3", "popcnt", "sse4_1"})
    with pytest.raises(RelayqError, match="a CPU with sse4_2, which this CPU lacks"):
        relayq.load(tmp_path / "stock.so")


@pytest.mark.slow
def test_a_module_that_relayq_had_no_part_in_replaces_one_already_loaded(path, tmp_path):
    shared = Path(shutil.copy(path, tmp_path / "model.so"))
    old = relayq.load(shared)
    x = stock.var("x", (3,))
    stock.build(stock.module([x], op.negative(x))).export_library(str(tmp_path / "new.so"))
    (tmp_path / "new.so").replace(shared)
    new = relayq.load(shared)
    np.testing.assert_array_equal(new(x=np.ones(3, "float32")), [-1, -1, -1])
    with pytest.raises(RelayqError):
        new(np.ones(4, "float32"))
    assert_right(old(A, B))


def test_files_that_are_not_modules(path, tmp_path):
    whole = path.read_bytes()
    other_host = lzma.decompress((RELEASED / ("relax" if RELAY else "relay") / "cpu.so.xz").read_bytes())
    contents = {"not a shared library": b"", "truncated": whole[: len(whole) // 2], "pip install": other_host}
    contents["another kind of CPU"] = whole[:18] + bytes([whole[18] ^ 1]) + whole[19:]
    for message, content in contents.items():
        (tmp_path / "bad.so").write_bytes(content)
        with pytest.raises(RelayqError, match=message):
            relayq.load(tmp_path / "bad.so")
    with pytest.raises(RelayqError, match="Cannot read"):
        relayq.load(tmp_path / "missing.so")


def test_a_failed_export_leaves_the_old_module(library, path):
    before = path.read_bytes()
    with pytest.raises(RelayqError, match="Cannot link"):
        library.export_library(path, options=["-lno_such_library"])
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.slow
def test_a_module_for_another_architecture_is_exported_and_not_run(tmp_path):
    foreign = relayq.build(module(), "cpu:cortex-a76" if platform.machine() == "x86_64" else "cpu:haswell")
    foreign.export_library(tmp_path / "model.tar")
    assert tarfile.is_tarfile(tmp_path / "model.tar")
    with pytest.raises(RelayqError, match="another kind of CPU"):
        foreign(A, B)
