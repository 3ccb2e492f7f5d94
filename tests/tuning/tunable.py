"""A small network to tune, and ways to see what its builds and its tuner do."""

import contextlib
import functools
import time

import psutil
import stock

import relayq
from relayq.hosts import lowering
from relayq.hosts.target import parse
from relayq.kernels import Kernel
from relayq.tuning.tasks import find_tasks

SHAPE = (1, 16, 6, 6)
IMAGE = stock.Weights(5).normal(*SHAPE)


@functools.cache
def network(filters=32, dtype_input="uint8"):
    x, draw = stock.var("x", SHAPE), stock.Weights()
    y = draw.conv(stock.nn.relu(draw.conv(x, 16, filters)), filters, 16, size=1)
    with relayq.qconfig(guard=False, dtype_input=dtype_input):
        return relayq.quantize(stock.module([x], y), dataset=IMAGE)


@functools.cache
def kernel_nodes(target="cpu", **options):
    with lowering.collect_kernels() as nodes:
        graph = relayq.hosts.current().lift(network(**options))
        lowering.plan_region(graph, 0, parse(target))
    return nodes


def tasks(records=(), **options):
    """The costliest first."""
    return sorted(find_tasks(kernel_nodes(**options), records), key=lambda task: -task.kernel.macs)


def neighbours(task, count):
    """Points that fit, and differ from the default in one knob."""
    defaults = task.kernel.defaults()
    changed = (task.point({**defaults, name: value}) for name in task.space for value in task.space[name])
    fitting = (point for point in changed if point != task.default and task.fits(point))
    return [next(fitting) for _ in range(count)]


@contextlib.contextmanager
def knobs_used(monkeypatch):
    """The knobs of each kernel that is generated in the block with any."""
    used, emit = {}, Kernel.emit

    def spy(kernel, inputs, knobs=None, *more):
        result = emit(kernel, inputs, knobs, *more)
        if knobs:
            used[kernel] = dict(knobs)
        return result

    with monkeypatch.context() as patch:
        patch.setattr(Kernel, "emit", spy)
        yield used


def addresses(processes):
    """The local end of each internet socket of these processes."""
    found = set()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            found.update(connection.laddr.ip for connection in process.net_connections())
    return found


def survivors(processes):
    """Those that have not ended after a generous wait. Where nobody reaps orphans, they end as zombies."""

    def runs(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE
        return False

    for _ in range(600):
        if not (processes := list(filter(runs, processes))):
            break
        time.sleep(0.1)
    return processes
