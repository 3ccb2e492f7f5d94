"""Branches, loops, sizes that depend on the data, and random numbers, on CUDA."""

import numpy as np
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
    on_cpu(normal(50, 8))  # The GPU runs once before its graph is recorded.
    for _ in range(2):
        np.testing.assert_array_equal(on_gpu(normal(50, 8))[1], on_cpu(normal(50, 8))[1])
