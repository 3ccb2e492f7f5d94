"""`relayq compile`: from ONNX to a module, by way of quantizing and perhaps tuning."""

import time
from argparse import Namespace
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import relayq
from relayq import hosts
from relayq.cli import common
from relayq.data import Images
from relayq.errors import RelayqError
from relayq.report import check_report_path, make_report, text
from relayq.runtime.cuda.toolkit import require_nvcc

WEIGHT_OPTIONS = ("group_size", "symmetric", "ratio", "embeddings", "max_divergence")


def run(args: Namespace) -> Any:
    """Returns the quantized module."""
    started = time.perf_counter()
    log = _check_arguments(args)
    config, dataset, target = common.configuration(args), common.dataset(args), args.target
    _check_target(target, args.tensor_cores)
    if log:
        _check_tuning(args, target, log)
    shapes, state = dict(args.shape), dict(args.state)
    with config:
        if args.weights:
            given = {name: value for name in WEIGHT_OPTIONS if (value := getattr(args, name)) is not None}
            qmod = relayq.compress_weights(
                args.model, args.weights, dataset=dataset, shapes=shapes, state=state, **given
            )
            counts = Counter(layer.precision for layer in relayq.layers(qmod))
            print(f"Layers: {', '.join(f'{count} {name}' for name, count in counts.items()) or 'none'}.")
        else:
            qmod = relayq.quantize(relayq.from_onnx(args.model, shapes, state=state), dataset=dataset)
    common.print_guard_choice(relayq.findings(qmod), config)
    if log and args.tune:
        relayq.tune(
            qmod,
            target,
            args.tune,
            log,
            tracker=args.tracker,
            key=args.device_key,
            tensor_cores=args.tensor_cores,
        )
    print(f"Building for {args.target}.")
    library = relayq.build(qmod, target, log, tensor_cores=args.tensor_cores)
    library.export_library(args.output)

    size = args.output.stat().st_size
    print(f"Wrote {args.output} ({text.megabytes(size)}) in {time.perf_counter() - started:.0f} s.")
    if args.report:
        preprocessing = str(dataset.reader) if isinstance(dataset, Images) else None
        report = make_report(qmod, library, args.model.name)
        for path in args.report:
            replace(report, module_bytes=size, preprocessing=preprocessing).write(path)
            print(f"Wrote {path}.")
    return qmod


def _check_arguments(args: Namespace) -> Path | None:
    """Everything that can be refused without reading the model. Returns the tuning log, if there is one."""
    log = args.log or (Path("tune.log") if args.tune else None)
    if args.output.suffix != ".so":
        raise RelayqError(f"The module {args.output} is a shared library, so its name must end in .so.")
    for name in WEIGHT_OPTIONS:
        if getattr(args, name) is not None and not args.weights:
            option = name.replace("_", "-")
            raise RelayqError(f"--{option} is for weight-only compression. Add --weights int8 or int4.")
    for_ranges = args.max_error, args.calibrate_mode, args.save_ranges, args.load_ranges
    if args.weights and (any(for_ranges) or args.max_drop is not None):
        raise RelayqError(
            "--weights leaves activations in float, so options for their ranges and error do not apply."
        )
    if (args.tracker or args.device_key) and not args.tune:
        raise RelayqError("--tracker and --device-key say where to tune. Add --tune 10m.")
    if log and not args.tune and not log.is_file():
        raise RelayqError(f"The tuning log {log} does not exist. Add --tune 10m to make it.")
    for path in args.report:
        check_report_path(path)
    read_log, written_log = (None, log) if args.tune else (log, None)
    common.check_outputs(
        [args.output, *args.report, args.save_ranges, written_log],
        [args.model, args.calib, args.labelled, args.load_ranges, read_log],
    )
    return log


def _check_tuning(args: Namespace, target: Any, log: Path) -> None:
    """Refuse a wrong log or a device that is not there before calibrating, rather than after."""
    from relayq.hosts import target as targets
    from relayq.tuning import devices
    from relayq.tuning.log import read

    if log.exists():
        read(log)
    if args.tune:
        devices.find(targets.parse(target), None, args.tracker, args.device_key)


def _check_target(name: str, tensor_cores: bool) -> None:
    hosts.current()
    from relayq.hosts import target as targets
    from relayq.hosts.linkers import cross_compiler

    target = targets.parse_all(name, tensor_cores)[0]
    if targets.device(target) == "cuda":
        require_nvcc()
    if targets.is_foreign(target):
        cross_compiler(targets.triple(target))
