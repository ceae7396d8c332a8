"""What the chart's parts say of each other. `make check-deploy` checks their form."""

import shutil
import subprocess
from types import SimpleNamespace

import pytest
import yaml

from runtime_service.routing import RouterCollector
from tests.runtime.test_deploy import DEPLOY, KINDS, port, settings_of

pytestmark = [pytest.mark.tools, pytest.mark.skipif(not shutil.which("helm"), reason="needs helm")]

CHART = DEPLOY / "helm/enginehouse"


def template(*flags):
    command = ["helm", "template", "team", CHART, "--values", CHART / "ci/all-values.yaml", *flags]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture(scope="module")
def parts():
    return {(one["kind"], one["metadata"]["name"]): one for one in yaml.safe_load_all(template().stdout)}


def server(parts, role, monkeypatch):
    pod = parts["Deployment", f"team-{role}"]["spec"]["template"]
    return pod, settings_of(pod["spec"]["containers"][0]["args"], parts["ConfigMap", "team"]["data"], monkeypatch)


@pytest.mark.parametrize("role", KINDS)
def test_the_values_reach_each_server(parts, role, monkeypatch):
    pod, settings = server(parts, role, monkeypatch)
    assert (settings.store, settings.cache_bytes) == ("s3://models/enginehouse", 500_000_000_000)
    assert pod["spec"]["terminationGracePeriodSeconds"] > settings.drain_seconds == 120
    assert pod["metadata"]["annotations"]["prometheus.io/port"] == str(port(settings.metrics_listen))


def test_the_inference_pool_finds_the_runtimes_and_their_metrics(parts, monkeypatch):
    pod, settings = server(parts, "runtime", monkeypatch)
    pool = parts["InferencePool", "team"]["spec"]
    assert pool["selector"]["matchLabels"] == pod["metadata"]["labels"]
    assert pool["targetPorts"] == [{"number": port(settings.http_listen)}] and settings.http_metrics
    assert pool["endpointPickerRef"] == {"name": "picker", "port": {"number": 9003}, "failureMode": "FailClose"}


def test_the_autoscaler_alone_sets_the_replicas_from_a_metric_that_exists(parts):
    scaler = parts["HorizontalPodAutoscaler", "team-runtime"]["spec"]
    assert "replicas" not in parts["Deployment", scaler["scaleTargetRef"]["name"]]["spec"]
    offered = RouterCollector(SimpleNamespace(pool=SimpleNamespace(records={}))).collect()
    assert scaler["metrics"][0]["pods"]["metric"]["name"] in {one.name for one in offered}


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        ("runtime.http=false", "needs runtime.http"),
        ("inferencePool.endpointPicker.service=", "endpointPicker.service"),
        ("autoscaling.minReplicas=20", "is above"),
        ("runtime.replica=3", "replica"),
        ("store=/a/folder", "store"),
        ("env.ENGINEHOUSE_DRAIN_SECONDS=600", "cannot hold ENGINEHOUSE_DRAIN_SECONDS"),
    ],
)
def test_wrong_values_are_refused(value, complaint):
    ended = template("--set", value)
    assert ended.returncode and complaint in ended.stderr
