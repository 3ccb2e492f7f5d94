"""The results of compare.py as Markdown tables."""

from statistics import geometric_mean, median
from typing import Any

Rows = dict[str, dict[str, Any]]
Results = dict[str, Rows]

PEERS = ("openvino", "openvino-thorough", "onnxruntime", "stock-tvm")
COLUMNS = {
    "top1": "Top-1 %",
    "lost": "Points lost",
    "changed": "Changed %",
    "int8_share": "Int8 MACs %",
    "quantize_s": "Quantize s",
    "prepare_s": "ONNX to deployable s",
}


def print_table(header: list[str], lines: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(header, *lines, strict=True)]
    for line in (header, ["-" * width for width in widths], *lines):
        print("|", " | ".join(map(str.ljust, line, widths)), "|")
    print()


def time_cell(times: list[float] | None) -> str:
    return f"{median(times):.2f} ({min(times):.2f}-{max(times):.2f})" if times else ""


def model_lines(model: str, rows: Rows, threads: list[int]) -> list[list[str]]:
    lines = []
    for engine, row in rows.items():
        figures = row | ({"lost": rows["float"]["top1"] - row["top1"]} if "top1" in row else {})
        if engine == "float":
            figures.pop("prepare_s", None)
        cells = [f"{figures[key]:.1f}" if key in figures else "" for key in COLUMNS]
        times = [time_cell(row.get("ms", {}).get(count)) for count in threads]
        lines.append([model, engine + (" (failed)" if "failed" in row else ""), *cells, *times])
    return lines


def speedup(rows: Rows, threads: int) -> float | None:
    """How many times faster relayq is than the fastest peer."""
    times = {engine: median(row["ms"][threads]) for engine, row in rows.items() if "ms" in row}
    peers = [times[peer] for peer in PEERS if peer in times]
    return min(peers) / times["relayq"] if peers and "relayq" in times else None


def changed_ratio(rows: Rows, images: int) -> float | None:
    """relayq's changed answers over the best peer's. No change counts as half an image."""
    changed = {engine: max(row["changed"], 50 / images) for engine, row in rows.items() if "changed" in row}
    peers = [changed[peer] for peer in PEERS if peer in changed]
    return changed["relayq"] / min(peers) if peers and "relayq" in changed else None


def print_tables(results: Results, threads: list[int], images: int) -> None:
    header = ["Model", "Engine", *COLUMNS.values(), *(f"ms, {count} thread(s)" for count in threads)]
    print_table(header, [line for item in results.items() for line in model_lines(*item, threads)])

    ratios = {
        model: [changed_ratio(rows, images), *(speedup(rows, count) for count in threads)]
        for model, rows in results.items()
    }
    columns = zip(*ratios.values(), strict=True)
    ratios["geometric mean"] = [None if None in column else geometric_mean(column) for column in columns]
    print_table(
        ["relayq against the best peer", "Changed answers", *(f"Speed, {n} thread(s)" for n in threads)],
        [[model, *(f"{ratio:.2f}x" if ratio else "" for ratio in row)] for model, row in ratios.items()],
    )
    rates = [
        (model, engine, row["rates"])
        for model, rows in results.items()
        for engine, row in rows.items()
        if "rates" in row
    ]
    if rates:
        lines = [[model, engine, *(f"{rate:.0f}" for rate in each.values())] for model, engine, each in rates]
        print_table(["Calls a second", "Engine", *rates[0][2]], lines)
    for model, rows in results.items():
        for engine, row in rows.items():
            if "failed" in row:
                print(f"{model}, {engine} failed: {row['failed']}")
