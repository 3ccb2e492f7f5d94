"""Read a model together with what is known of its state and its text."""

from collections.abc import Mapping
from dataclasses import asdict, replace

import numpy as np

from relayq.graph.node import Graph
from relayq.graph.state import TEXT, TOKENS, logits_of, with_state
from relayq.onnx_io.files import Source, load_model
from relayq.onnx_io.host_import import Frontend
from relayq.onnx_io.inputs import Shapes
from relayq.onnx_io.merged_decoder import SWITCH, joined_arms
from relayq.onnx_io.reader import read_loaded
from relayq.onnx_io.text_files import text_settings
from relayq.shapes import Constant


def read_with_state(
    source: Source,
    shapes: Shapes | None,
    frontend: Frontend | None,
    state: Mapping[str, str | int] | None = None,
) -> Graph:
    detached: dict[str, np.ndarray] = {}
    model, folder = load_model(source, detached)

    def read(shapes: Shapes | None) -> Graph:
        return read_loaded(model, folder, shapes, frontend, detached=detached)

    if any(value.name == SWITCH for value in model.graph.input) and SWITCH not in (shapes or {}):
        graph = joined_arms(lambda has_past: read({**(shapes or {}), SWITCH: Constant(has_past)}))
    else:
        graph = read(shapes)
    graph = with_state(graph, state)
    is_decoder = bool(logits_of(graph))
    if folder is None or not (is_decoder or any(node.name == TOKENS for node in graph.inputs)):
        return graph
    return replace(graph, attrs={**graph.attrs, TEXT: asdict(text_settings(folder, is_decoder))})
