"""The thread pool, and how many of its threads a model uses. How fast it is belongs to the benchmarks."""

import gc
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import stock
from stock import op

import relayq
from relayq import RelayqError, system
from relayq.runtime.threads import POOL_SOURCE, ThreadChoice, thread_count

VALUES = stock.Weights().normal(512, 512)
needs_two_cpus = pytest.mark.skipif(system.logical_cpus() < 2, reason="needs two CPUs")


@pytest.fixture(scope="module", params=["relayq", "stock"])
def path(request, tmp_path_factory):
    x, path = stock.var("x", VALUES.shape), tmp_path_factory.mktemp("threads") / "model.so"
    mod = relayq.prerequisite_optimize(stock.module([x], op.tanh(x)))
    (relayq.build if request.param == "relayq" else stock.build)(mod).export_library(str(path))
    return path


def run_script(script, path):
    prelude = "import os, sys, threading, numpy as np, relayq\nones = np.ones((512, 512), 'float32')\n"
    subprocess.run([sys.executable, "-c", prelude + script, str(path)], check=True, timeout=120)


def running_threads():
    return {task.name for task in Path("/proc/self/task").iterdir()}


@pytest.mark.hostless
@pytest.mark.parametrize("machine", ["native", "aarch64"])
def test_the_pool_alone(machine, tmp_path):
    """`pool_check.c` freezes the workers, fails tasks, and launches from several threads at once."""
    emulator = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"] if machine == "aarch64" else []
    compiler = "aarch64-linux-gnu-gcc" if emulator else "cc"
    if not all(map(shutil.which, [compiler, *emulator[:1]])):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {compiler} and qemu-user")
    source, program = Path(__file__).with_name("pool_check.c"), tmp_path / "check"
    subprocess.run(
        [compiler, "-Wall", "-Werror", f"-I{POOL_SOURCE.parent}", source, "-o", program], check=True
    )
    subprocess.run([*emulator, program], check=True, timeout=120)


@needs_two_cpus
@pytest.mark.slow
def test_a_model_gets_its_threads_after_stock_tvm_has_run(path):
    script = """
os.environ["TVM_NUM_THREADS"] = "2"
import tvm
tvm.get_global_func("runtime.config_threadpool")(1, 1)  # Its pool now has one thread for good.
model = relayq.load(sys.argv[1], threads=2)
before = len(os.listdir("/proc/self/task"))
assert np.allclose(model(ones), np.tanh(1))
assert len(os.listdir("/proc/self/task")) == before + 1
"""
    run_script(script, path)


@needs_two_cpus
def test_idle_workers_sleep_and_go_with_their_module(tmp_path):
    x = stock.var("x", VALUES.shape)
    model = relayq.build(stock.module([x], op.tanh(x))).model
    before = running_threads()
    model(VALUES)
    (worker,) = running_threads() - before
    while "\nState:\tS" not in Path(f"/proc/self/task/{worker}/status").read_text():
        time.sleep(0.01)
    del model
    gc.collect()
    while worker in running_threads():  # It has been joined, and the system takes a moment more.
        time.sleep(0.01)


def test_short_lived_callers_leave_no_workers_behind(path):
    model = relayq.load(path)
    np.testing.assert_allclose(model(VALUES), np.tanh(VALUES), atol=1e-6)
    before = running_threads()
    for _ in range(20):
        caller = threading.Thread(target=model, args=(VALUES,))
        caller.start()
        caller.join()
        before.add(str(caller.native_id))
    assert running_threads() <= before


@pytest.mark.slow
def test_a_child_forked_during_a_call_can_run_the_model(path):
    script = """
model = relayq.load(sys.argv[1], threads=2)
expected = model(ones)
threading.Thread(target=lambda: [model.repeat(200) for _ in iter(int, 1)], daemon=True).start()
for _ in range(5):
    if os.fork() == 0:
        os._exit(int((model(ones) != expected).any()))
    assert os.wait()[1] == 0
os._exit(0)
"""
    run_script(script, path)


@pytest.mark.hostless
def test_the_number_of_threads(monkeypatch):
    for name, count in {"physical_cores": 4, "logical_cpus": 8, "cpu_quota": 100}.items():
        monkeypatch.setattr(system, name, lambda count=count: count)
    for variable in ("TVM_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(variable, raising=False)
    assert thread_count() == 4
    monkeypatch.setenv("TVM_NUM_THREADS", "3")
    assert [thread_count(n) for n in (None, 6, 99)] == [3, 6, 8]
    with pytest.raises(RelayqError, match="positive"):
        thread_count(0)


@pytest.mark.hostless
@pytest.mark.parametrize(("others", "restored"), [([{1}, {2}, {3}], True), ([set(range(8))] * 3, False)])
def test_stock_tvms_pinning_is_undone_and_a_users_is_not(others, restored, monkeypatch):
    masks, changes = iter([set(range(4)), *others]), []
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda task: next(masks))
    monkeypatch.setattr(os, "sched_setaffinity", lambda task, cpus: changes.append(set(cpus)))
    monkeypatch.setattr(Path, "iterdir", lambda folder: [folder / str(task) for task in (1, 2, 3)])
    system.undo_tvm_pinning()
    assert changes == [set(range(8))] * restored


@pytest.mark.hostless
def test_short_calls_settle_on_the_faster_count_and_follow_a_change():
    choice = ThreadChoice(4)

    def mean_seconds(times):
        total = 0
        for _ in range(50_000):
            total += times[choice.count]
            choice.record(times[choice.count])
        return total / 50_000

    assert mean_seconds({1: 3e-4, 4: 5e-4}) < 3e-4 * 1.02
    assert mean_seconds({1: 3e-4, 4: 2e-4}) < 2e-4 * 1.06
    choice = ThreadChoice(4)
    assert mean_seconds({1: 1.0, 4: 0.01}) == pytest.approx(0.01)
