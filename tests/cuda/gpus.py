"""Builds graphs for a GPU, real or emulated, and reads what nvcc and the emulator say about them."""

import collections
import json
import re
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import emulator
import numpy as np
import pytest
from graphs import assert_close, random_inputs

from relayq import hosts
from relayq.errors import RelayqError
from relayq.graph import Window
from relayq.graph import build as b
from relayq.graph.ops import evaluate
from relayq.kernels import plan
from relayq.kernels.cuda.machine import machine_for
from relayq.library import Library

only_emulated = pytest.mark.skipif(
    not emulator.is_active(), reason="needs the emulator, and this GPU is real"
)


DP4A = "75 without tensor cores"


def target(arch):
    hosts.current()
    from relayq.hosts.target import parse

    return parse("cuda:sm_75", tensor_cores=False) if arch == DP4A else parse(f"cuda:sm_{arch}")


def runnable(arch):
    """The target, unless the GPU is real and cannot run it."""
    hosts.current()
    if not emulator.is_active() and not 75 <= machine_for(target(arch)).arch <= machine_for(None).arch:
        pytest.skip(f"this GPU and toolkit cannot run code for sm_{arch}")
    return target(arch)


def planned(graph, arch):
    return [node.attrs["kernel"] for node in plan(graph, target(arch)).nodes if node.op == "kernel"]


def in_network(x):
    """`x` as an earlier layer would hand it over: in the layout that the planner chooses."""
    after = [(0, 1)] + [(0, 0)] * (x.rank - 3)
    return b.pool("max", x, Window.of([2, *[1] * (x.rank - 3)], padding=after))


def run(graph, arch, inputs):
    results = Library(graph, runnable(arch))(*inputs)
    return list(results) if isinstance(results, tuple) else [results]


def check(graph, arch, inputs=None):
    """Build a graph as one module, run it, and compare with the NumPy reference."""
    inputs = inputs or random_inputs(np.random.default_rng(0), graph)
    for found, expected in zip(run(graph, arch, inputs), evaluate(graph, *inputs), strict=True):
        assert_close(found, expected)


def random_knobs(rng, kernel, fixed):
    while True:
        knobs = {name: int(rng.choice(values)) for name, values in kernel.space().items()} | fixed
        try:
            kernel.tensors(knobs)
        except RelayqError:
            continue
        return knobs


def counted(action):
    """What the emulator counted in each launch that `action` made. Nothing, on a real GPU."""
    with tempfile.NamedTemporaryFile("r") as file, pytest.MonkeyPatch.context() as patch:
        patch.setenv("EMULATE_COUNTERS", file.name)
        action()
        return list(map(json.loads, file))


def slow_calls(action):
    """How often `action` made the emulator "allocate", "free" or "wait"."""
    with tempfile.NamedTemporaryFile("r") as file, pytest.MonkeyPatch.context() as patch:
        patch.setenv("EMULATE_CALLS", file.name)
        action()
        return collections.Counter(file.read().split())


def cuobjdump(*arguments):
    folder = Path(sysconfig.get_path("purelib"), "nvidia/cu13/bin")
    tool = shutil.which("cuobjdump", path=folder) or shutil.which("cuobjdump")
    if tool is None:
        pytest.skip("reading SASS needs cuobjdump: pip install nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm")
    return subprocess.run([tool, *arguments], capture_output=True, text=True, check=True).stdout


def fatbin_in(library):
    """The device code of an exported module, as a file beside it."""
    content = library.read_bytes()
    start = content.index(bytes.fromhex("50ed55ba01001000"))
    size = 16 + int.from_bytes(content[start + 8 : start + 16], "little")
    library.with_suffix(".fatbin").write_bytes(content[start : start + size])
    return library.with_suffix(".fatbin")


def machine_code(library):
    """For each kernel of an exported module, its SASS as (address, opcode, operands)."""
    functions = re.split(r"Function : (\w+)", cuobjdump("-sass", fatbin_in(library)))[1:]
    instruction = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([\w.]+)([^;]*);")
    return {
        name: [(int(address, 16), opcode, rest) for address, opcode, rest in instruction.findall(text)]
        for name, text in zip(functions[::2], functions[1::2], strict=True)
    }


def main_loop(code):
    """The opcodes between the longest backward branch and its target, or all of them if there is no loop."""
    jumps = [
        (int(rest.split()[-1], 16), address) for address, opcode, rest in code if opcode.startswith("BRA")
    ]
    loops = [(start, end) for start, end in jumps if start < end]
    start, end = max(loops, key=lambda loop: loop[1] - loop[0], default=(0, code[-1][0]))
    return [opcode for address, opcode, _ in code if start <= address <= end and opcode != "NOP"]


def spills(code):
    return [opcode for _, opcode, _ in code if opcode.startswith(("STL", "LDL"))]
