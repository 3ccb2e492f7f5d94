"""Branches, loops, sizes that depend on the data, and random numbers, on CUDA."""

import pytest
from gpus import runnable
from onnx_models import run_onnxruntime
from whole_models import assert_same_results, branching, detecting, noisy, normal, selecting

import relayq

pytestmark = [pytest.mark.cuda, pytest.mark.slow]


@pytest.mark.parametrize("make", [branching, detecting, selecting])
def test_it_gives_onnxruntimes_results(make):
    model, calls = make()
    library = relayq.build(relayq.from_onnx(model), runnable(80))
    for feeds in calls[:3]:
        assert_same_results(library(**feeds), run_onnxruntime(model, feeds))


def test_random_numbers_are_the_cpus():
    on_gpu, on_cpu = (relayq.build(relayq.from_onnx(noisy()), target) for target in (runnable(80), "cpu"))
    x = normal(50, 8)
    series = [on_cpu(x)[1].tolist() for _ in range(4)]
    first = series.index(on_gpu(x)[1].tolist())  # Recording the graph takes a run or two.
    assert on_gpu(x)[1].tolist() == series[first + 1]
