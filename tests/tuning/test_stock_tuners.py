"""AutoTVM's own tuners, on relayq's tasks and on TVM's, with the builder and runner that relayq offers."""

import numpy as np
import psutil
import pytest
import stock
import tunable
import tvm
from tunable import IMAGE, knobs_used, network

import relayq
from relayq.hosts.target import parse
from relayq.tuning import log

pytestmark = [pytest.mark.relay, pytest.mark.slow]


@pytest.fixture(scope="module")
def options():
    from relayq.hosts.relay.local import LocalBuilder, LocalRunner

    runner = LocalRunner(timeout=120, number=1, repeat=1, cooldown_interval=0)
    return tvm.autotvm.measure_option(LocalBuilder(timeout=120, n_parallel=1), runner)


def knobs_of(config):
    return {name: entity.val for name, entity in config._entity_map.items()}


def costliest_task(mod, target):
    tasks = tvm.autotvm.task.extract_from_program(mod["main"], params={}, target=parse(target))
    return max(tasks, key=lambda task: task.flop)


def tune(tuner, trials, options, path):
    """Returns each trial's error number: 0 is none, and 1 is for knobs that do not go together."""
    tuner.tune(trials, options, callbacks=[tvm.autotvm.callback.log_to_file(str(path))])
    return [result.error_no for _, result in tvm.autotvm.record.load_from_file(path)][-trials:]


def check_that_a_build_uses(path, target, monkeypatch):
    timed = [each for each in tvm.autotvm.record.load_from_file(path) if each[1].error_no == 0]
    best, _ = min(timed, key=lambda each: np.mean(each[1].costs))
    with knobs_used(monkeypatch) as used, tvm.autotvm.apply_history_best(str(path)):
        (result,) = stock.run(network(), IMAGE, target=parse(target))
    assert list(used.values()) == [knobs_of(best.config)]
    assert [record.knobs for record in log.for_building(log.read(path))] == list(used.values())
    np.testing.assert_array_equal(result, relayq.build(network())(IMAGE))


def test_the_four_tuners(options, tmp_path, monkeypatch):
    from tvm.autotvm import tuner
    from tvm.autotvm.tuner.sa_model_optimizer import SimulatedAnnealingOptimizer

    task, path = costliest_task(network(), "cpu"), tmp_path / "tune.log"
    assert tune(tuner.GridSearchTuner(task), 1, options, path) == [0]
    annealing = SimulatedAnnealingOptimizer(task, n_iter=3, parallel_size=8)
    learner = tuner.XGBTuner(task, plan_size=2, num_threads=1, optimizer=annealing)
    for each, trials in ((tuner.RandomTuner(task), 1), (tuner.GATuner(task, 3, 1), 4), (learner, 5)):
        assert set(tune(each, trials, options, path)) <= {0, 1}
    assert len(set(map(len, learner.cost_model.feature_cache.get("itervar").values()))) == 1
    check_that_a_build_uses(path, "cpu", monkeypatch)
    assert not tunable.addresses([psutil.Process(), *psutil.Process().children(recursive=True)])


@pytest.mark.cuda
def test_cuda_tasks_of_relayq_and_of_tvm(options, tmp_path, monkeypatch):
    grid = tvm.autotvm.tuner.GridSearchTuner
    assert tune(grid(costliest_task(network(), "cuda")), 1, options, tmp_path / "tune.log") == [0]
    check_that_a_build_uses(tmp_path / "tune.log", "cuda", monkeypatch)

    x = stock.var("x", (1, 4, 2, 2))
    task = costliest_task(stock.module([x], stock.Weights().conv(x, 4, 4, size=1)), "cuda")
    assert not task.name.startswith("relayq")
    assert tune(grid(task), 1, options, tmp_path / "stock.log") == [0]


def test_stock_autotvm_reads_what_relayq_writes(tmp_path, monkeypatch):
    task, path = tunable.tasks()[0], tmp_path / "tune.log"
    knobs = task.knobs(tunable.neighbours(task, 3)[-1])
    trial = log.make_record(task.kernel, task.kernel.defaults(), 1e-9, parse("cpu"), trial=True)
    log.append(path, [trial, log.make_record(task.kernel, knobs, 1e-6, parse("cpu"))])
    _, (entry, _) = tvm.autotvm.record.load_from_file(path)
    assert knobs_of(costliest_task(network(), "cpu").config_space.get(entry.config.index)) == knobs
    with knobs_used(monkeypatch) as used, tvm.autotvm.apply_history_best(str(path)):
        stock.build(network(), parse("cpu"))
    assert used == {task.kernel: knobs}
