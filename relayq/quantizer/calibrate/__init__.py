"""The calibrate pass: from an annotated graph to a float simulation of the 8-bit network.

`network` reads the marks. With a dataset, `statistics` streams it once for the ranges, `fit` rounds the
weights, and `guard` checks the result, all on `probe`s of the network. `decisions` writes the graph,
and `summary` tells the user.
"""

from relayq.quantizer.calibrate.pipeline import calibrate

__all__ = ["calibrate"]
