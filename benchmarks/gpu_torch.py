"""The benchmark's networks in PyTorch: float16, channels-last, on cuDNN, replayed as a CUDA graph."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch.nn import functional


def _conv(x: Any, weights: Any, bias: Any, strides: list[int], pads: list[int], group: int) -> Any:
    return functional.conv2d(x, weights, bias, strides, pads[:2], groups=group)


OPS: dict[str, Callable[..., Any]] = {
    "Add": torch.add,
    "Clip": lambda x, *_: functional.relu6(x, inplace=True),
    "Conv": _conv,
    "Flatten": lambda x: x.flatten(1),
    "Gemm": lambda x, weights, bias, **_: functional.linear(x, weights, bias),
    "GlobalAveragePool": lambda x: functional.adaptive_avg_pool2d(x, 1),
    "LayerNormalization": lambda x, gain: functional.layer_norm(x, gain.shape, gain),
    "MatMul": torch.matmul,
    "Gelu": functional.gelu,
    "Mul": torch.mul,
    "Reshape": lambda x, shape: x.reshape(*x.shape[:2], *shape[2:]),
    "Softmax": lambda x: x.softmax(-1),
    "Transpose": lambda x, perm: x.permute(perm),
    "MaxPool": lambda x, kernel_shape, strides, pads: functional.max_pool2d(
        x, kernel_shape, strides, pads[:2]
    ),
    "Relu": torch.relu_,
}


@torch.inference_mode()
def load(path: Path, batch: np.ndarray, on_gpu: bool) -> Callable[[int], np.ndarray]:
    """A function that runs the network so many times and returns its result. A rehearsal runs on the CPU."""
    device, dtype = ("cuda", torch.float16) if on_gpu else ("cpu", torch.float32)

    def tensor(array: np.ndarray) -> Any:
        if array.dtype.kind == "i":
            return array.tolist()
        result = torch.tensor(array, device=device, dtype=dtype)
        return result.contiguous(memory_format=torch.channels_last) if result.ndim == 4 else result

    graph = onnx.load(path).graph
    given = {
        "x": tensor(batch),
        **{each.name: tensor(numpy_helper.to_array(each)) for each in graph.initializer},
    }

    def forward() -> Any:
        values = dict(given)
        for node in graph.node:
            attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
            values[node.output[0]] = OPS[node.op_type](*(values[name] for name in node.input), **attributes)
        return values[graph.output[0].name]

    torch.backends.cudnn.benchmark = True
    result, replay = forward(), forward
    if on_gpu:
        forward()
        torch.cuda.synchronize()
        recording = torch.cuda.CUDAGraph()
        with torch.cuda.graph(recording):
            result = forward()
        replay = recording.replay

    @torch.inference_mode()  # A graph that was recorded in that mode must be replayed in it.
    def run(times: int, _kept_alive: Any = given) -> np.ndarray:
        for _ in range(times):
            replay()
        return result.float().cpu().numpy()

    return run
