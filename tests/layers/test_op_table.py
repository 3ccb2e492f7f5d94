"""The generated parts of docs/ops.md. Running this file writes them anew."""

import re
import textwrap
from pathlib import Path

import numpy as np
import tvm

from relayq import kernels
from relayq.graph import Graph, LayerInfo, Window, compose, routines
from relayq.graph import build as b
from relayq.graph.ops import OPS, Kind
from relayq.graph.packed import Packed, Packing
from relayq.graph.recurrent import Cell, Operands, scan
from relayq.hosts import target
from relayq.onnx_io.reader import RULES

PAGE = Path(__file__).parents[2] / "docs" / "ops.md"
TARGETS = {
    "CPU": tvm.target.Target({"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "cascadelake"}),
    "CUDA, sm_61 to sm_72": target.parse("cuda:sm_61"),
    "CUDA, sm_75": target.parse("cuda:sm_75"),
    "CUDA, sm_80 and later": target.parse("cuda:sm_80"),
}


def image(dtype="uint8", channels=32):
    return b.placeholder("x", (1, 16, 16, channels), dtype)


def conv(x, groups=1):
    dtype = "float32" if x.dtype == "float32" else "int8"
    return b.conv(x, b.const(np.ones((32, 3, 3, x.shape[-1] // groups), dtype)), Window.of([3, 3]), groups)


def recurrence():
    states = [b.placeholder("", shape) for shape in [(4, 1, 32), (4, 1, 1), (1, 1, 32)]]
    weights = [b.const(np.ones((32, 32), "int8")), *[b.const(np.ones(32, "float32"))] * 2]
    return scan(Cell("rnn", (("tanh",),)), Operands(*states, *weights), LayerInfo("rnn"))


def of_kind(kind):
    return [name for name, op in OPS.items() if op.kind is kind]


def rows():
    """The ops of the table that a row stands for, what they run, and an example to plan."""
    matrix, indices = b.placeholder("x", (1, 64, 32), "uint8"), b.placeholder("indices", (8,), "int64")
    indices_3d = b.placeholder("places", (1, 64, 1), "int64")
    packing, zeros = Packing(4, 64, 64, 64), np.zeros((64, 64))
    arrays = packing.pack_codes(zeros), packing.pack_scales(zeros[:, :1])
    packed = Packed(packing, tuple(b.const(array[None]) for array in arrays))
    return [
        (["conv"], "int8 conv: 1-D to 3-D, grouped, transposed", conv(image())),
        (["conv"], "the same, with channels not a multiple of 4", conv(image(channels=6))),
        (["conv"], "int8 depthwise conv", conv(image(), groups=32)),
        (["conv"], "int8 dense", compose.dense(matrix, b.const(np.ones((32, 32), "int8")))),
        (
            ["conv"],
            "int8 matmul of two activations",
            compose.matmul(matrix, b.placeholder("y", (2, 32, 32), "int8")),
        ),
        (["conv"], "float conv", conv(image("float32"))),
        (
            ["conv"],
            "float dense and matmul",
            compose.dense(b.placeholder("x", (64, 32)), b.placeholder("y", (32, 32))),
        ),
        (
            ["packed_matmul"],
            "dense on compressed weights: one row",
            packed.matmul(b.placeholder("x", (1, 64))),
        ),
        (["packed_matmul"], "the same, for many rows", packed.matmul(b.placeholder("x", (64, 64)))),
        (["packed_gather"], "embedding of compressed weights", packed.gather(indices)),
        (["scan"], "the steps of an LSTM, GRU or RNN", recurrence()),
        (["pool"], "max, average, global and adaptive pools", b.pool("max", image(), Window.of([2, 2]))),
        (["reduce"], "softmax, layer norm and other reductions", compose.softmax(image("float32"))),
        (["gather"], "embedding, resize, reflected padding", b.gather(image(), indices, 1)),
        (["scatter"], "ONNX's scatters", b.scatter(matrix, indices_3d, matrix)),
        (
            ["routine"],
            "sorting, running totals, suppression, random numbers, a branch's result",
            routines.largest(b.placeholder("x", (4, 64)), 3),
        ),
        (["concat"], "concatenation", b.concat([image(), image()], -1)),
        (["pad"], "constant padding that no conv absorbs", b.pad(image(), [(0, 0), (1, 1), (1, 1), (0, 0)])),
        (
            of_kind(Kind.ELEMENTWISE),
            "arithmetic that no kernel above absorbs",
            compose.gelu(image("float32")),
        ),
        (of_kind(Kind.VIEW), "a view that has to be stored", b.transpose(image(), (0, 2, 1, 3))),
    ]


def kernel_table():
    lines = [["Op", "Runs", *TARGETS], ["---"] * (2 + len(TARGETS))]
    for ops, use, example in rows():
        planned = [kernels.plan(Graph((), (example,)), each).nodes for each in TARGETS.values()]
        found = [[node.attrs["kernel"] for node in nodes if node.op == "kernel"] for nodes in planned]
        main = [max(each, key=lambda kernel: kernel.macs).name for each in found]
        lines.append([", ".join(f"`{op}`" for op in ops), use, *(f"`{name}`" for name in main)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def generated_page():
    page = PAGE.read_text(encoding="utf-8")
    onnx_ops = textwrap.fill(", ".join(sorted(op for op in RULES if "." not in op)) + ".", 110)
    for name, content in {"kernels": kernel_table(), "onnx": onnx_ops}.items():
        page = re.sub(f"(?s)(<!-- {name} -->\n).*?(<!-- end -->)", rf"\g<1>{content}\n\g<2>", page)
    return page


def test_every_op_that_needs_a_kernel_has_a_row():
    computed = {name for name, op in OPS.items() if op.kind not in (Kind.LEAF, Kind.BARRIER)}
    assert computed <= {op for ops, _, _ in rows() for op in ops}


def test_the_page_is_up_to_date():
    assert PAGE.read_text(encoding="utf-8") == generated_page(), f"Run: python {__file__}"


if __name__ == "__main__":
    PAGE.write_text(generated_page(), encoding="utf-8")
