"""`relayq.tune` with its real workers."""

import math
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest
import tunable
import tvm
from tunable import IMAGE, knobs_used, network
from tvm.rpc.tracker import Tracker

import relayq
from relayq.graph import codec
from relayq.hosts.target import parse
from relayq.kernels import tir
from relayq.tuning import log
from relayq.tuning.candidates import CandidateTimer
from relayq.tuning.devices import Devices
from relayq.tuning.interrupts import interrupt_held
from relayq.tuning.jobs import ENTRY

pytestmark = pytest.mark.slow

A_MOMENT = 0.01  # However short the budget, there is one round.


def check_round_trip(path, target, monkeypatch):
    """The next build uses just what the log chose, and its export gives the untuned results."""
    chosen = {record.description: record.knobs for record in log.for_building(log.read(path))}
    with knobs_used(monkeypatch) as used:
        relayq.build(network(), target, path).export_library(path.with_suffix(".so"))
    assert {codec.dumps(kernel): knobs for kernel, knobs in used.items()} == chosen != {}
    assert all(math.isfinite(record.seconds) for record in log.read(path))
    np.testing.assert_array_equal(relayq.load(path.with_suffix(".so"))(IMAGE), relayq.build(network())(IMAGE))


@pytest.mark.cuda
def test_tune_build_export_and_reload_for_cuda(tmp_path, monkeypatch):
    assert relayq.tune(network(), "cuda", A_MOMENT, tmp_path / "tune.log").trials == 4
    check_round_trip(tmp_path / "tune.log", "cuda", monkeypatch)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_opened_no_socket_leaves_no_process_and_resumes(tmp_path, monkeypatch, stop):
    path = tmp_path / "tune.log"
    script = (
        "import signal, sys, relayq, tunable; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "relayq.tune(tunable.network(), 'cpu', 3600, sys.argv[1])"
    )
    here = Path(__file__).parent
    monkeypatch.setenv("PYTHONPATH", f"{here}:{here.parent}", prepend=":")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    command = [sys.executable, "-c", script, path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as tuner:
        try:
            while not (path.exists() and path.read_bytes().count(b"\n") >= 5):
                assert tuner.poll() is None, tuner.stderr.read()
                workers = psutil.Process(tuner.pid).children(recursive=True)
                assert not tunable.addresses([psutil.Process(tuner.pid), *workers])
                time.sleep(0.1)
            send = os.killpg if stop == signal.SIGINT else os.kill  # Ctrl-C reaches the workers too.
            send(tuner.pid, stop)
            assert tuner.wait(120) == -stop
        finally:
            tuner.kill()
        assert workers and not tunable.survivors(workers)
    if stop == signal.SIGINT:
        assert not list(tmp_path.glob("relayq-*"))
        return
    with path.open("a") as records:
        records.write(path.read_text()[:200])
    assert relayq.tune(network(), "cpu", A_MOMENT, path).resumed >= 4
    check_round_trip(path, "cpu", monkeypatch)


def test_ctrl_c_during_builds_drops_the_waiting_ones_and_comes_after_them(tmp_path, monkeypatch):
    task, timer = tunable.tasks()[0], CandidateTimer(None, parse("cpu"), Devices(), tmp_path)
    build, results = timer.workers.build, []

    def interrupted(modules):
        signal.raise_signal(signal.SIGINT)
        results.extend(build(modules))
        return results

    monkeypatch.setattr(timer.workers, "build", interrupted)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores Ctrl-C.
    with pytest.raises(KeyboardInterrupt), interrupt_held(timer.cancel), closing(timer.workers):
        list(timer.time_kernels({task: tunable.neighbours(task, 2)}, 0))
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    assert ["Tuning was stopped" in result for result in results] == [True] * 3


def test_a_candidate_that_crashes_fails_alone(tmp_path):
    task = tunable.tasks()[0]
    sound, crashing = tunable.neighbours(task, 2)
    inputs, result = task.trial.kernel.placeholders(), task.kernel.layer.result
    end = tir.T.Evaluate(tir.T.call_extern("int32", "raise", int(signal.SIGKILL)))
    output = tvm.te.extern([result.shape], inputs, lambda *_: end, dtype=result.dtype)
    task._modules[crashing] = tir.module_of({ENTRY: [*inputs, output]})
    timer = CandidateTimer(None, parse("cpu"), Devices(), tmp_path)
    with closing(timer.workers):
        ((_, times),) = timer.time_kernels({task: [crashing, sound]}, 0)
    assert [math.isfinite(times[point]) for point in (task.default, crashing, sound)] == [True, False, True]


@pytest.fixture
def tracker():
    """The address of a tracker that has a device with the key "board"."""
    tracker = Tracker("127.0.0.1", port=9200, port_end=9999, silent=True)
    address = ("127.0.0.1", tracker.port)
    server = tvm.rpc.Server("127.0.0.1", 9200, 9999, tracker_addr=address, key="board", silent=True)
    with closing(tvm.rpc.connect_tracker(*address)) as client:
        while not client.summary()["server_info"]:
            time.sleep(0.1)
    yield f"127.0.0.1:{tracker.port}"
    server.terminate()
    tracker.terminate()


def test_tuning_through_a_tracker(tracker, tmp_path, monkeypatch):
    path = tmp_path / "tune.log"
    with pytest.raises(relayq.RelayqError, match="no device with the key 'phone'. It has: 'board'"):
        relayq.tune(network(), "cpu", A_MOMENT, path, tracker=tracker, key="phone")
    assert relayq.tune(network(), "cpu", A_MOMENT, path, tracker=tracker, key="board").trials == 4
    check_round_trip(path, "cpu", monkeypatch)


def test_a_tracker_that_is_down_is_named(tmp_path):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(relayq.RelayqError, match=f"No RPC tracker answers at {address}"):
            relayq.tune(network(), log=tmp_path / "tune.log", tracker=address, key="board")
