"""Stock AutoTVM, from extraction to a build that uses the log."""

import functools

import numpy as np
import pytest
import stock
import tvm

import relayq
from relayq.kernels import Kernel

pytestmark = pytest.mark.relay

SHAPE = (1, 16, 8, 8)
IMAGE = stock.Weights(5).normal(*SHAPE)
TARGET = "llvm"


@functools.cache
def network(filters=16):
    x, draw = stock.var("x", SHAPE), stock.Weights()
    y = stock.op.mean(draw.conv(x, 16, filters), [2, 3])
    with relayq.qconfig(guard=False):
        return relayq.quantize(stock.module([x], draw.dense(y, filters, 16)), dataset=IMAGE)


def conv_task(mod):
    conv = tvm.ir.Op.get("nn.conv2d")
    (task,) = tvm.autotvm.task.extract_from_program(mod["main"], params={}, target=TARGET, ops=[conv])
    return task


def record(task):
    """A record of knobs that fit and are not the defaults."""
    from relayq.hosts import lowering
    from relayq.hosts.relay import templates

    kernel = lowering.read_kernel(task.args[0])
    for config in map(task.config_space.get, range(len(task.config_space))):
        knobs = templates.knobs_of(config)
        try:
            task.instantiate(config)
        except tvm.autotvm.task.space.InstantiationError:
            continue
        if knobs != kernel.defaults():
            measured = tvm.autotvm.MeasureResult((1e-6,), 0, 0, 0)
            return knobs, (tvm.autotvm.MeasureInput(task.target, task, config), measured)
    raise AssertionError("the kernel has nothing to tune")


@pytest.fixture
def knobs_used(monkeypatch):
    used, emit = [], Kernel.emit

    def spy(kernel, inputs, knobs=None, *more):
        used.append(knobs)
        return emit(kernel, inputs, knobs, *more)

    monkeypatch.setattr(Kernel, "emit", spy)
    return used


@pytest.mark.slow
def test_a_record_is_used_and_a_foreign_one_is_not(tmp_path, knobs_used):
    tasks = tvm.autotvm.task.extract_from_program(network()["main"], params={}, target=TARGET)
    assert len(tasks) >= 2
    assert all(task.name.startswith("relayq.cpu.") for task in tasks)
    knobs, entry = record(conv_task(network()))
    log = tmp_path / "tune.log"
    log.write_text(tvm.autotvm.record.encode(*entry) + "\n")

    def tuned_run(mod, target=TARGET):
        knobs_used.clear()
        with tvm.autotvm.apply_history_best(str(log)):
            return stock.run(mod, IMAGE, target=target)[0], list(filter(None, knobs_used))

    result, used = tuned_run(network())
    assert used == [knobs]
    np.testing.assert_array_equal(result, stock.run(network(), IMAGE)[0])
    assert tuned_run(network(filters=32))[1] == []
    assert tuned_run(network(), target="llvm -mcpu=haswell")[1] == []


@pytest.mark.slow
def test_a_builder_process_finds_the_template():
    task = conv_task(network())
    builder = tvm.autotvm.LocalBuilder(n_parallel=1, timeout=300)
    builder.set_task(task, {})
    (built,) = builder.build([record(task)[1][0]])
    assert built.error is None
    assert built.arg_info[0][1] == "uint8"
