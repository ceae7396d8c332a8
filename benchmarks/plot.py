"""Draws throughput against latency, with a line for each `curve-` suite in its input. It needs matplotlib.

python -m benchmarks.gpu curve-dense curve-sparse curve-hybrid | python -m benchmarks.plot docs/throughput.svg
"""

import json
import sys
from collections import defaultdict
from collections.abc import Iterable
from itertools import cycle
from typing import NamedTuple

from matplotlib import pyplot
from matplotlib.ticker import LogLocator

_LABEL_PLACES = (((5, -10), "left"), ((-4, 5), "right"))


class Point(NamedTuple):
    requests: int
    milliseconds: float
    rate: float


def curves(lines: Iterable[str]) -> dict[str, list[Point]]:
    """By each one's label."""
    found = defaultdict(list)
    for report in map(json.loads, lines):
        if report["suite"].startswith("curve-"):
            kind, weights = report["suite"].removeprefix("curve-"), report["build"].get("quantization", "bf16")
            point = report["workload"]["concurrency"], report["per_token_ms"]["p50"], report["output_tokens_per_second"]
            found[f"{report['shape']} ({kind}), {weights}"].append(Point(*point))
    return {label: sorted(points) for label, points in found.items()}


def main() -> None:
    if not (found := curves(sys.stdin)):
        sys.exit(f"The input has no results of a curve.\n{__doc__}")
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "enginehouse"})
    figure, axes = pyplot.subplots(figsize=(7, 4), layout="constrained")
    # Labels change sides from line to line, since points of two models can coincide.
    for (label, points), (offset, side) in zip(found.items(), cycle(_LABEL_PLACES)):
        _, latencies, rates = zip(*points, strict=True)
        (line,) = axes.plot(latencies, rates, marker="o", label=label)
        for requests, latency, rate in points:
            style = {"color": line.get_color(), "fontsize": "small", "horizontalalignment": side}
            axes.annotate(f"{requests:,}", (latency, rate), xytext=offset, textcoords="offset points", **style)
    axes.set(xlabel="Median milliseconds between a request's tokens", ylabel="Output tokens a second")
    # One request and a full batch are orders of magnitude apart on both axes.
    axes.set(title="128 tokens in and 128 out, by requests at once", xscale="log", yscale="log")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter("{x:,g}")
        axis.set_minor_formatter("")
    axes.margins(0.1)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(sys.argv[1], metadata={"Date": None})


if __name__ == "__main__":
    main()
