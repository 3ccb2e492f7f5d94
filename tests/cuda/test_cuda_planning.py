"""Which kernel and layout each layer gets. Nothing is compiled here."""

import math

import numpy as np
import pytest
from gpus import DP4A, in_network, planned, target
from graphs import conv, graph_of, requantized
from kernels.test_cpu_kernels import mobile_block
from resnet_layers import LAYERS, resnet_layer

from relayq.graph import build as b
from relayq.graph import compose as c
from relayq.kernels import plan
from relayq.kernels.cuda.tiling import BlockTiling, Gemm

# channels, filters, groups, data type: the kernel for sm_60, for dp4a, and with tensor cores
SHAPE_CLASSES = {
    (64, 64, 1, "uint8"): ("conv2d_nchwc", "conv2d_nchwc_dp4a", "conv2d_mma"),
    (64, 64, 1, "int8"): ("conv2d_nchwc", "conv2d_nchwc_dp4a", "conv2d_mma"),
    (24, 36, 1, "uint8"): ("conv2d_nchwc", "conv2d_nchwc_dp4a", "conv2d_nchwc_dp4a"),
    (32, 32, 8, "uint8"): ("conv2d_nchwc", "conv2d_nchwc_dp4a", "conv2d_nchwc_dp4a"),
    (3, 64, 1, "uint8"): ("conv2d_nchw",) * 3,
    (64, 126, 1, "uint8"): ("conv2d_nchw",) * 3,
    (20, 16, 2, "uint8"): ("conv2d_nchw",) * 3,
    (32, 32, 32, "uint8"): ("depthwise",) * 3,
    (64, 64, 1, "float32"): ("conv2d_float",) * 3,
}


def names(graph, arch):
    return [kernel.name.removeprefix("cuda.") for kernel in planned(graph, arch)]


@pytest.mark.parametrize("shape_class", SHAPE_CLASSES, ids=str)
def test_kernel_of_each_shape_class(shape_class):
    channels, filters, groups, dtype = shape_class
    x = b.placeholder("x", (1, 9, 9, channels), dtype)
    graph = graph_of(conv(np.random.default_rng(0), x, filters, (3, 3), groups))
    assert tuple(name for arch in (60, DP4A, 75) for name in names(graph, arch)) == SHAPE_CLASSES[shape_class]


@pytest.mark.parametrize(
    ("rows", "arch", "name"), [(1, 80, "dense_dp4a"), (32, 80, "dense_mma"), (32, 60, "dense")]
)
def test_kernel_of_a_dense_layer(rows, arch, name):
    graph = graph_of(c.dense(b.placeholder("x", (rows, 64), "uint8"), b.const(np.ones((40, 64), "int8"))))
    assert names(graph, arch) == [name]


@pytest.mark.parametrize("arch", [DP4A, 80])
def test_one_launch_a_layer_and_one_layout_between_them(arch):
    kernels = planned(mobile_block(np.random.default_rng(0)), arch)
    expected = ["clear_flag", "map", "conv2d_nchw", "conv2d_nchwc_dp4a", "depthwise", "conv2d_nchwc_dp4a"]
    assert [kernel.name for kernel in kernels] == [f"cuda.{name}" for name in expected]
    assert [kernels[i].layer.result.shape for i in (3, 4)] == [(1, 9, 10, 10, 8)] * 2


@pytest.mark.parametrize(
    ("channels", "stride", "arch", "stored"),
    [
        (6, 1, 75, (1, 6, 9, 9)),
        (12, 1, 75, (1, 3, 9, 9, 4)),
        (48, 1, DP4A, (1, 3, 9, 9, 16)),
        (48, 2, DP4A, (1, 9, 9, 48)),
        (64, 2, DP4A, (1, 2, 9, 9, 32)),
        (12, 1, 80, (1, 3, 9, 9, 4)),
        (64, 1, 80, (1, 9, 9, 64)),
    ],
)
def test_the_layout_follows_the_channels_and_their_reader(channels, stride, arch, stored):
    x = in_network(b.placeholder("x", (1, 9, 9, channels), "uint8"))
    graph = graph_of(conv(np.random.default_rng(0), x, 16, (3, 3), strides=(stride, stride)))
    assert planned(graph, arch)[0].layer.result.shape == stored


def test_a_float_first_layer_reads_its_nchw_input_in_place():
    rng = np.random.default_rng(0)
    first = conv(rng, c.channels_last(b.placeholder("x", (1, 3, 9, 9))), 16, (3, 3))
    assert names(graph_of(requantized(rng, first)), 75) == ["clear_flag", "conv2d_float"]


def test_a_tensor_that_is_read_across_its_planes_stays_channel_last():
    x = in_network(b.placeholder("x", (2, 4, 4, 8), "uint8"))
    flattened = c.dense(b.reshape(x, (2, -1)), b.const(np.ones((4, 128), "int8")))
    assert plan(graph_of(flattened), target(75)).outputs[0].inputs[0].shape == x.shape


@pytest.mark.parametrize(
    "arch", [DP4A, pytest.param(80, marks=pytest.mark.slow), pytest.param(90, marks=pytest.mark.slow)]
)
def test_default_grids_fill_the_device_at_batch_1(arch):
    split = []
    for name in LAYERS:
        kernel = next(each for each in planned(resnet_layer(name, batch=1), arch) if "conv" in each.name)
        tiling = BlockTiling(**kernel.defaults())
        assert math.prod(tiling.grid(Gemm.of(kernel.layer))) >= 0.7 * kernel.machine.multiprocessors, name
        assert all(value in kernel.space()[knob] for knob, value in kernel.defaults().items())
        split += [name] * (tiling.slices > 1)
    assert "late 3x3" in split
