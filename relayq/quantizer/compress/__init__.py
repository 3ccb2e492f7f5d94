"""Weight compression: int8 or int4 weights under float activations. `pipeline.compress` is the pass."""
