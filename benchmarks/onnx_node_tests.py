"""Run ONNX's own node tests through relayq, and count how they end.

python benchmarks/onnx_node_tests.py [--match REGEX] [--list]

Each model is compiled in float for this CPU. One that is refused gets a second chance with all inputs but the
first made constant, as a real model would have its axes and shapes. A result is wrong only if ONNX Runtime,
where it can run the test, agrees with the test.
"""

import argparse
import logging
import multiprocessing
import re
import sys
import warnings
from collections import Counter
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

import relayq
from relayq.onnx_io.host_import import RANDOM_OPS

FAULTS = ("wrong", "raw exception", "crash")
SECONDS_EACH = 120
Outcome = tuple[str, str]


def arrays(values: Any) -> list[Any]:
    return [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]


def matches(found: Any, case: Any) -> bool:
    expected = arrays(case.data_sets[0][1])
    if len(found) != len(expected):
        return False
    for actual, wanted in zip(found, map(np.asarray, expected), strict=True):
        if (actual.shape, actual.dtype) != (wanted.shape, wanted.dtype):
            return False
        tolerance = max(case.rtol, 4e-3 if wanted.dtype == "float16" else 0)
        if wanted.dtype.kind == "f":
            if not np.allclose(actual, wanted, tolerance, max(case.atol, tolerance / 100), equal_nan=True):
                return False
        elif not np.array_equal(actual, wanted):
            return False
    return True


def onnxruntime_disagrees(case: Any) -> bool:
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)
    feeds = dict(zip((x.name for x in case.model.graph.input), arrays(case.data_sets[0][0]), strict=True))
    try:
        return not matches(
            onnxruntime.InferenceSession(case.model.SerializeToString()).run(None, feeds), case
        )
    except Exception:  # It cannot run the test.
        return False


def attempt(case: Any, inputs_kept: int) -> Outcome:
    model, inputs = onnx.ModelProto(), arrays(case.data_sets[0][0])
    model.CopyFrom(case.model)
    for value, array in zip(model.graph.input[inputs_kept:], inputs[inputs_kept:], strict=True):
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), value.name))
    del model.graph.input[inputs_kept:]
    try:
        results = relayq.build(relayq.from_onnx(model))(*inputs[:inputs_kept])
    except relayq.RelayqError as error:
        return "refused", str(error)
    except Exception as error:
        return "raw exception", f"{type(error).__name__}: {str(error).strip()[-200:]}"
    if matches(results if isinstance(results, tuple) else [results], case):
        return "passed", ""
    if any(node.op_type.startswith(RANDOM_OPS) for node in model.graph.node):
        return "random", ""
    return "disputed" if onnxruntime_disagrees(case) else "wrong", ""


def run_case(case: Any, answer: Connection) -> None:
    inputs = arrays(case.data_sets[0][0])
    outcome = attempt(case, len(inputs))
    if (
        outcome[0] == "refused"
        and len(inputs) > 1
        and all(isinstance(x, np.ndarray | np.generic) for x in inputs)
    ):
        outcome = attempt(case, 1)
    answer.send(outcome)


def isolated(case: Any) -> Outcome:
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=run_case, args=(case, sender))
    child.start()
    child.join(SECONDS_EACH)
    child.kill()
    return receiver.recv() if receiver.poll() else ("crash", f"exit status {child.exitcode}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--match", default="", help="only the tests whose names this finds")
    parser.add_argument("--list", action="store_true", help="also print each refusal")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    from onnx.backend.test.case.node import collect_testcases

    cases = [case for case in collect_testcases() if re.search(args.match, case.name)]
    attempt(
        next(case for case in collect_testcases() if case.name == "test_atan"), 1
    )  # Children find it all loaded.
    counts: Counter[str] = Counter()
    for case in cases:
        outcome, detail = isolated(case)
        counts[outcome] += 1
        if outcome in FAULTS or (args.list and outcome != "passed"):
            print(f"{outcome}: {case.name} {' '.join(detail.split())}", flush=True)
    print(f"{len(cases)} tests: {', '.join(f'{count} {outcome}' for outcome, count in counts.most_common())}")
    sys.exit(any(counts[fault] for fault in FAULTS))


if __name__ == "__main__":
    main()
