"""ONNX in and out, so that both hosts get the same graph from a file. `reader.read` is the way in."""
