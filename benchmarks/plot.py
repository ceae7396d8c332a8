"""Draws throughput against latency from the output of the FP8 suite. It needs matplotlib.

python -m benchmarks.gpu fp8 | python -m benchmarks.plot docs/throughput.svg
"""

import json
import sys

from matplotlib import pyplot


def main() -> None:
    reports = [json.loads(line) for line in sys.stdin]
    points = sorted(
        (report["workload"]["concurrency"], report["per_token_ms"]["p50"], report["output_tokens_per_second"])
        for report in reports
        if report["suite"] == "fp8" and (report["case"] in ("one", "128/128") or report["case"].endswith("at once"))
    )
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "enginehouse"})
    figure, axes = pyplot.subplots(figsize=(7, 3.6), layout="constrained")
    _, latencies, rates = zip(*points, strict=True)
    axes.plot(latencies, rates, marker="o")
    for requests, latency, rate in points:
        axes.annotate(f"{requests:,}", (latency, rate), xytext=(6, -11), textcoords="offset points")
    axes.set(xlabel="Median milliseconds between a request's tokens", ylabel="Output tokens a second")
    axes.set(title="FP8, 128 in and 128 out, by requests at once", xlim=(0, 1.12 * max(latencies)))
    axes.margins(y=0.1)
    axes.grid(alpha=0.3)
    figure.savefig(sys.argv[1], metadata={"Date": None})


if __name__ == "__main__":
    main()
