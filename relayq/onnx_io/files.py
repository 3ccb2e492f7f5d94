"""ONNX files and their tensors, with a one-line error for each way in which they can be broken."""

import os
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx.external_data_helper import uses_external_data

from relayq.errors import RelayqError
from relayq.onnx_io import mapping
from relayq.system import mapped

Source = str | os.PathLike[str] | onnx.ModelProto


def load_model(
    source: Source, detached: dict[str, np.ndarray] | None = None
) -> tuple[onnx.ModelProto, Path | None]:
    """The model with its own functions inlined, and the folder of its weight files, which stay unread.

    `detached` receives a file's large initializers, as views of it, and the model then lacks their data.
    """
    if isinstance(source, onnx.ModelProto):
        model, folder, label = source, None, "The model"
    else:
        model, folder, label = _parse(Path(source), detached), Path(source).parent, str(source)
    # A file that was cut between two fields still parses; the opsets come after the graph.
    if not model.graph.output or not model.opset_import:
        raise RelayqError(f"{label} is empty or truncated: it has no outputs or no opset. Export it again.")
    return onnx.inliner.inline_local_functions(model) if model.functions else model, folder


def _parse(path: Path, detached: dict[str, np.ndarray] | None) -> onnx.ModelProto:
    try:
        if detached is not None:
            return mapping.parse(mapped(path), detached)
        return onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise RelayqError(f"Cannot read {path}: {error.strerror}. Give the path of an ONNX file.") from None
    except DecodeError:
        raise RelayqError(f"{path} is truncated or is not an ONNX file. Export or copy it again.") from None


def load_tensor(tensor: onnx.TensorProto, folder: Path | None) -> np.ndarray:
    if not uses_external_data(tensor):
        return _decode(tensor, "", "The model")
    location = {entry.key: entry.value for entry in tensor.external_data}.get("location", "")
    if folder is None:
        raise RelayqError(f"The model keeps its weights in {location!r}. Pass its path, not a ModelProto.")
    if not (folder / location).exists():
        raise RelayqError(f"The weight file {folder / location} is missing. Put it beside the model.")
    return _decode(tensor, str(folder), f"The weight file {folder / location}")


def _decode(tensor: onnx.TensorProto, folder: str, label: str) -> np.ndarray:
    try:
        return onnx.numpy_helper.to_array(tensor, folder)
    except (OSError, TypeError, ValueError, onnx.checker.ValidationError) as error:
        cause = first_line(error)
        raise RelayqError(
            f"{label} does not hold {tensor.name!r} ({cause}). Export or copy it again."
        ) from None


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
