"""The search and its verdicts, against a timer whose times follow a formula and whose clock is its own."""

import math
import random
import time

import numpy as np
import pytest
import tunable
import tvm

import relayq
from relayq.hosts.target import parse
from relayq.kernels import tir
from relayq.tuning import log, run
from relayq.tuning.jobs import ENTRY, KernelJob
from relayq.tuning.proposals import propose
from relayq.tuning.tasks import Task


def distance(task, point, ideal):
    """How many steps the knobs are from the ideal ones."""
    ranks = map(sorted, task.space.values())
    return sum(abs(rank.index(a) - rank.index(b)) for rank, a, b in zip(ranks, point, ideal, strict=True))


def ideal(task):
    return tuple(
        min(values, key=lambda v: v == old)
        for values, old in zip(task.space.values(), task.default, strict=True)
    )


class PaperLab:
    """A trial takes a second. `in_network` is the tuned network's time, where the baseline's is 1."""

    builders = 1

    def __init__(self, monkeypatch, in_network=0.9):
        self.target, self.in_network = parse("cpu"), in_network
        self.now, self.tried = 0, []
        self.monkeypatch = monkeypatch
        monkeypatch.setattr(Task, "fits", lambda task, point: True)

    def tune(self, path, seconds):
        with self.monkeypatch.context() as patch:
            patch.setattr(time, "monotonic", lambda: self.now)
            patch.setattr(run, "find_tasks", lambda _, records: tunable.tasks(records))
            return run.run(self, path, self.now + seconds)

    def seconds(self, task, point):
        return 1e-9 * task.kernel.macs * 1.1 ** distance(task, point, ideal(task))

    def build_network(self, records):
        return None

    def time_networks(self, libraries, seconds):
        return [1, self.in_network]

    def time_kernels(self, candidates, seconds):
        for task, points in candidates.items():
            self.now += len(points)
            self.tried += [(task.kernel, point) for point in points]
            yield task, {point: self.seconds(task, point) for point in (task.default, *points)}


def outcome(path):
    return tunable.tasks(log.read(path))


def test_the_budget_goes_to_the_costliest_kernel_and_its_winner_is_logged(monkeypatch, tmp_path):
    timer, path = PaperLab(monkeypatch), tmp_path / "tune.log"
    result = timer.tune(path, 60)
    heavy, *light = outcome(path)
    assert 50 <= timer.now <= 66
    has_tried_all = len(heavy.times) == math.prod(map(len, heavy.space.values()))  # as with Winograd on AVX2
    assert has_tried_all or len(heavy.times) > 3 * sum(len(task.times) for task in light)
    assert heavy.chosen == min(heavy.times, key=heavy.times.get) != heavy.default
    assert result.improved >= 1 and result.speedup == pytest.approx(1 / 0.9)


def test_winners_are_dropped_if_the_whole_network_is_no_faster(monkeypatch, tmp_path):
    path = tmp_path / "tune.log"
    assert PaperLab(monkeypatch, in_network=1.01).tune(path, 30).improved == 0
    assert min(outcome(path)[0].times.values()) < outcome(path)[0].times[outcome(path)[0].default]
    assert all(task.chosen == task.default for task in outcome(path))


def test_a_lucky_time_does_not_win(monkeypatch, tmp_path):
    class Lucky(PaperLab):
        def seconds(self, task, point):
            first_time = self.tried.count((task.kernel, point)) == 1
            return 1 if point == task.default else 0.5 if first_time else 0.99

    assert Lucky(monkeypatch).tune(tmp_path / "tune.log", 30).improved == 0


def test_a_logged_winner_that_is_slower_here_gives_way_to_the_default(monkeypatch, tmp_path):
    class Elsewhere(PaperLab):
        def seconds(self, task, point):
            return 1 if point == task.default else 1.5

    path = tmp_path / "tune.log"
    PaperLab(monkeypatch).tune(path, 30)
    assert outcome(path)[0].chosen != outcome(path)[0].default
    Elsewhere(monkeypatch).tune(path, 30)
    assert all(task.chosen == task.default for task in outcome(path))


def test_an_interrupted_run_changes_no_build_and_the_next_repeats_no_trial(monkeypatch, tmp_path):
    class Interrupted(PaperLab):
        def seconds(self, task, point):
            if self.now > 20:
                raise KeyboardInterrupt
            return super().seconds(task, point)

    path = tmp_path / "tune.log"
    with pytest.raises(KeyboardInterrupt):
        Interrupted(monkeypatch).tune(path, 100)
    assert log.for_building(log.read(path)) == []
    done = {(task.kernel, point) for task in outcome(path) for point in task.times if point != task.default}
    timer = PaperLab(monkeypatch)
    result = timer.tune(path, 30)
    assert result.resumed == len(done) > 0
    assert not done.intersection(timer.tried[: result.trials])


def test_proposals_find_the_best_of_a_large_space_in_few_trials(monkeypatch):
    monkeypatch.setattr(Task, "fits", lambda task, point: True)
    task, rng = tunable.tasks()[0], random.Random(0)
    task.space = {name: tuple(range(8)) for name in "abcd"}
    task.default, best = (4, 4, 4, 4), (6, 3, 5, 2)
    task.times[task.default] = 1.1 ** distance(task, task.default, best)
    for _ in range(15):
        task.times |= {point: 1.1 ** distance(task, point, best) for point in propose(task, 4, rng)}
    assert len(task.times) == 61
    assert distance(task, min(task.times, key=task.times.get), best) <= 1


def test_a_candidate_with_a_wrong_result_gets_no_time():
    task = tunable.tasks()[1]
    trial, layer = task.trial, task.trial.kernel.layer
    assert trial.calls > 1
    inputs = trial.kernel.placeholders()
    right = trial.kernel.emit(inputs, task.knobs(tunable.neighbours(task, 1)[0]))
    wrong = tvm.te.compute(right.shape, lambda *index: tir.T.const(1, layer.result.dtype))
    variants = trial.kernel.tensors(task.knobs(task.default)), [*inputs, wrong], [*inputs, right]
    modules = [tir.build_module({ENTRY: tensors}, parse("cpu")) for tensors in variants]
    times = KernelJob([], 0, layer.inputs, trial.constants, layer.result, trial.calls).measure(
        modules, tvm.cpu()
    )
    np.testing.assert_array_equal(np.isfinite(times), [True, False, True])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seconds": "10m"}, "positive number"),
        ({"seconds": math.nan}, "positive number"),
        ({"threads": 0}, "positive integer"),
        ({"log": "no/such/folder/tune.log"}, "folder does not exist"),
        ({"target": "cpu:bdver2"}, "cannot run code for that target"),
        ({"key": "board"}, "needs both"),
        ({"tracker": "127.0.0.1", "key": "board"}, "HOST:PORT"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(relayq.RelayqError, match=message):
        relayq.tune(tunable.network(), **options)
    assert not list(tmp_path.iterdir())
