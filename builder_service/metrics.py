"""What a worker tells Prometheus."""

from prometheus_client import Counter, Gauge, Histogram

BUILDS = Counter("enginehouse_builds", "Builds that this worker ended.", ["outcome"])
RUNNING = Gauge("enginehouse_builds_running", "Builds on this worker.")
QUEUED = Gauge("enginehouse_builds_queued", "Builds that wait for any worker.")
RETRIES = Counter("enginehouse_build_retries", "Tries repeated because something was out of reach.")
TAKEOVERS = Counter("enginehouse_build_takeovers", "Builds of dead workers that this worker queued again.")
STAGE_SECONDS = Histogram(
    "enginehouse_build_stage_seconds",
    "Time spent in each stage of a build.",
    ["stage"],
    buckets=(0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000, 10000),
)
