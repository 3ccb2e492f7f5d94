"""What the SASS and the emulator's counts tell of the default kernels' speed."""

import numpy as np
import pytest
from gpus import DP4A, counted, machine_code, main_loop, only_emulated, planned, spills, target
from graphs import graph_of, random_inputs
from resnet_layers import LAYERS, resnet_layer

from relayq.kernels import tir
from relayq.library import Library

pytestmark = [pytest.mark.cuda, pytest.mark.slow]


def conv_code(names, batch, arch, folder):
    """The SASS of the conv of each layer."""
    graphs = [resnet_layer(name, batch) for name in names]
    kernels = [kernel for graph in graphs for kernel in planned(graph, arch) if "conv" in kernel.name]
    module = tir.build_module({f"k{i}": kernel.tensors() for i, kernel in enumerate(kernels)}, target(arch))
    module.export_library(str(folder / "kernels.so"))
    code = machine_code(folder / "kernels.so")
    return [code[f"k{i}_kernel"] for i in range(len(names))]


def count(opcodes, prefix):
    return sum(opcode.startswith(prefix) for opcode in opcodes)


@pytest.mark.parametrize("batch", [1, 32])
def test_the_main_loop_is_mostly_dp4a_and_loads_ahead_of_it(batch, tmp_path):
    for name, code in zip(LAYERS, conv_code(LAYERS, batch, DP4A, tmp_path), strict=True):
        loop = main_loop(code)
        assert not spills(code), name
        assert count(loop, "IDP.4A.U8.S8") >= 0.75 * len(loop), name
        assert count(loop, "BAR") == 1, name
        moves = ("LDS", "STS") if name == "stem" else ("LDS", "STS", "LDG")
        assert all(".128" in opcode for opcode in loop if opcode.startswith(moves)), name
        last_load = max(i for i, opcode in enumerate(loop) if opcode.startswith("LDG"))
        assert count(loop[last_load:], "IDP") >= 0.75 * count(loop, "IDP"), name


def test_the_tensor_core_loop_copies_asynchronously(tmp_path):
    for code in conv_code(["early 3x3", "late reduce"], 32, 80, tmp_path):
        loop = main_loop(code)
        assert not spills(code)
        assert count(loop, "IMMA.16832.U8.S8") > count(loop, "LDSM") > 0
        assert count(loop, "LDGSTS") > 0
        assert count(loop, "STS") == count(loop, "IDP.4A") == 0


@pytest.mark.parametrize(("arch", "instruction"), [(75, "IMMA.8816"), (90, "IMMA.16832")])
def test_aligned_convs_are_on_tensor_cores_with_no_spills(arch, instruction, tmp_path):
    for name, code in zip(LAYERS, conv_code(LAYERS, 32, arch, tmp_path), strict=True):
        assert count([opcode for _, opcode, _ in code], instruction) > 0, name
        assert not spills(code), name


@only_emulated
@pytest.mark.parametrize("arch", [DP4A, 75, 80])
def test_no_bank_conflicts_and_loads_fill_their_sectors(arch):
    names = ("stem", "strided 3x3", "strided shortcut", "late reduce")
    graph = graph_of(*(resnet_layer(name, 1).outputs[0] for name in names))
    library, inputs = Library(graph, target(arch)), random_inputs(np.random.default_rng(0), graph)
    launches = counted(lambda: library(*inputs))
    assert len({launch["kernel"] for launch in launches if "conv" in launch["kernel"]}) == len(names)
    for launch in launches:
        assert launch["bank_conflicts"] == 0, launch
        assert launch["load_bytes"] >= 0.85 * 32 * launch["load_sectors"], launch
