"""Test, tune and time relayq on this machine's GPU, beside stock TVM, PyTorch and TensorRT.

python benchmarks/gpu.py --work FOLDER

Each step is a process that ends within ten minutes, and adds its figures to FOLDER/results.json. Run the
command again to go on from where it stopped. To rehearse it on small inputs with no GPU:

EMULATE_ARCH=sm_80 tests/emulate python benchmarks/gpu.py --work FOLDER --rehearse
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import gpu_steps
from gpu_networks import NETWORKS

from relayq.files import atomic_write

STEP_SECONDS = 570
REHEARSAL = {"networks": ["resnet18", "encoder"], "batches": [1], "size": 32, "tune_seconds": 20}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--work", type=Path, default=Path("gpu-benchmark"), help="the folder for results, logs and modules")
    add("--networks", nargs="+", choices=list(NETWORKS), default=list(NETWORKS), help="default: all")
    add("--batches", nargs="+", type=int, default=[1, 32], help="default: 1 32")
    add("--size", type=int, default=224, help="image side in pixels (default: 224)")
    add("--tune-seconds", type=int, default=300, help="for each tuned build, up to 400 (default: 300)")
    add(
        "--only",
        nargs="+",
        default=[""],
        metavar="TEXT",
        help="only the steps with one of these in their name",
    )
    add("--steps", type=int, help="stop after this many steps")
    add("--jobs", type=int, default=1, help="above 1, first build the untuned modules, so many at a time")
    add("--retry", action="store_true", help="also run the steps that failed or were skipped before")
    add("--rehearse", action="store_true", help="small inputs, few tests, and timings that mean nothing")
    add("--pack", type=Path, metavar="FILE.tar.xz", help="only pack all this for a host with no network")
    add("--python-version", default="3.12", help="of that host (default: 3.12)")
    add("--step", help=argparse.SUPPRESS)
    if parser.parse_args().rehearse:
        parser.set_defaults(**REHEARSAL)
    args = parser.parse_args()
    if not 0 < args.tune_seconds <= 400:
        parser.error("--tune-seconds must be from 1 to 400, so that a step ends within ten minutes")
    if args.jobs < 1:
        parser.error("--jobs must be 1 or more")
    return args


def run_step(name: str, folder: Path) -> dict[str, Any]:
    """In a process group of its own, so that a crash or a hang costs one step and leaves no worker behind."""
    log, result = folder / f"{name}.log", folder / f"{name}.json"
    result.unlink(missing_ok=True)
    command, start = [sys.executable, *sys.argv, "--step", name], time.monotonic()
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
        try:
            process.wait(STEP_SECONDS)
        except subprocess.TimeoutExpired:
            return {"failed": f"ran over {STEP_SECONDS} s; see {log}"}
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode:
        return {"failed": f"exit status {process.returncode}; see {log}"}
    return json.loads(result.read_text()) | {"step_seconds": round(time.monotonic() - start)}


def print_table(steps: dict[str, dict[str, Any]]) -> None:
    peaks = steps.get("peaks", {})
    print(f"\n{peaks.get('device', 'GPU')}\n")
    print("| Step | ms | TMAC/s | Share of peak | Note |\n|---|---|---|---|---|")
    for name, figures in steps.items():
        if "ms" in figures and "failed" not in figures:
            rate = steps[f"{name.partition('.')[0]}.build"]["macs"] / figures["ms"] / 1e9
            peak = peaks.get(f"{figures.get('instruction')}_tmacs")
            share = f"{rate / peak:.0%}" if peak else ""
            note = f"relative error {figures['error']:.2g}" if "error" in figures else ""
            print(f"| {name} | {figures['ms']:.3f} | {rate:.3g} | {share} | {note} |")
        elif not name.endswith(".build") or "failed" in figures:
            print(f"| {name} | | | | {', '.join(f'{key}: {value}' for key, value in figures.items())} |")


def main() -> None:
    args = parse_arguments()
    if args.pack:
        from gpu_pack import pack

        return pack(args.pack, args.python_version)
    args.work = args.work.resolve()
    folder, path, steps = args.work / "steps", args.work / "results.json", gpu_steps.all_steps(args)
    if args.step:
        (folder / f"{args.step}.json").write_text(json.dumps(steps[args.step]()))
        return None

    folder.mkdir(parents=True, exist_ok=True)
    settings = {
        "version": 1,
        "rehearsal": args.rehearse,
        "size": args.size,
        "tune_seconds": args.tune_seconds,
    }
    results = json.loads(path.read_text()) if path.exists() else {"settings": settings, "steps": {}}
    if results["settings"] != settings:
        sys.exit(f"{path} was made with other settings, {results['settings']}. Use those, or another --work.")
    done = {
        name
        for name, found in results["steps"].items()
        if not (args.retry and {"failed", "skipped"} & set(found))
    }
    wanted = {name for name in steps if any(text in name for text in args.only)}
    wanted |= {f"{name.partition('.')[0]}.build" for name in wanted}
    wanted |= {name.replace("whole-calls", "mma") for name in wanted}
    waiting = [name for name in steps if name in wanted - done]
    waiting = waiting[: args.steps]

    def record(name: str, figures: dict[str, Any]) -> None:
        print(f"{name}: {figures.get('failed', 'done')}", flush=True)
        results["steps"][name] = figures
        with atomic_write(path) as draft:
            draft.write_text(json.dumps(results, indent=1))

    together = [name for name in waiting if name.endswith(".build") and args.jobs > 1]
    with ThreadPoolExecutor(args.jobs) as pool:
        for name, figures in zip(together, pool.map(partial(run_step, folder=folder), together), strict=True):
            record(name, figures)
    for name in waiting:
        if name not in together:
            record(name, run_step(name, folder))
    print_table(results["steps"])
    if args.rehearse:
        print("\nThis was a rehearsal: its timings mean nothing.")
    sys.exit(any("failed" in found for found in results["steps"].values()))


if __name__ == "__main__":
    main()
