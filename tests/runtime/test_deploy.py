"""The files in deploy/ must start the servers with settings that exist. `make check-deploy` checks their form."""

import re
from pathlib import Path

import pytest
import yaml

from builder_service.settings import BuilderSettings, WorkerSettings
from enginehouse.endpoint import METHODS
from runtime_service.settings import RuntimeSettings
from service_core.settings import read_settings

DEPLOY = Path(__file__).parents[2] / "deploy"
KINDS = {"builder": BuilderSettings, "worker": WorkerSettings, "runtime": RuntimeSettings}


def settings_of(arguments, variables, monkeypatch):
    variables = {name: value for name, value in variables.items() if not name.startswith("HF_")}
    known = {f"ENGINEHOUSE_{name.upper()}" for kind in KINDS.values() for name in kind.__struct_fields__}
    assert variables.keys() <= known
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    settings = read_settings(KINDS[arguments[0]], arguments[0], arguments[1:])
    assert settings.tokens_file and not settings.allow_unauthenticated
    return settings


def resources(role):
    """The role's Deployment, and then its Services."""
    return sorted(yaml.safe_load_all((DEPLOY / f"kubernetes/{role}.yaml").read_text()), key=lambda one: one["kind"])


def port(address):
    return int(address.rpartition(":")[2])


@pytest.mark.parametrize("role", KINDS)
def test_compose(role, monkeypatch):
    service = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"][role]
    settings = settings_of(service["command"], service["environment"], monkeypatch)
    assert all(port(published) == port(settings.listen) for published in service.get("ports", []))
    assert settings.health_listen in service["healthcheck"]["test"][-1]


@pytest.mark.parametrize("role", KINDS)
def test_kubernetes(role, monkeypatch):
    variables = yaml.safe_load((DEPLOY / "kubernetes/settings.yaml").read_text())["data"]
    deployment, *services = resources(role)
    pod = deployment["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    settings = settings_of(container["args"], variables, monkeypatch)
    health_names = {"", *(method.containing_service.full_name for method in METHODS.values())}
    for probe in (value["grpc"] for name, value in container.items() if name.endswith("Probe")):
        assert probe["port"] == port(settings.health_listen)
        assert probe.get("service", "") in health_names
    assert all(service["spec"]["ports"][0]["port"] == port(settings.listen) for service in services)
    assert pod["terminationGracePeriodSeconds"] > settings.drain_seconds


def test_compose_builds_once_and_gives_every_service_what_it_needs():
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    assert [role for role in KINDS if "build" in services[role]] == ["builder"]
    assert all("HF_TOKEN" in services[role]["environment"] for role in KINDS)
    for role in ("worker", "runtime"):
        assert services[role]["shm_size"] and services[role]["pull_policy"] == "never"
        assert "builder" in services[role]["depends_on"]


@pytest.mark.parametrize("role", ["worker", "runtime"])
def test_a_rollout_needs_no_spare_gpu_and_ranks_have_shared_memory(role):
    spec = resources(role)[0]["spec"]
    assert spec["strategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}
    assert "/dev/shm" in [mount["mountPath"] for mount in spec["template"]["spec"]["containers"][0]["volumeMounts"]]


def test_a_pool_without_a_ready_replica_can_be_reached_to_mend_it():
    deployment, traffic, manage = resources("runtime")
    assert manage["spec"]["selector"] == deployment["spec"]["template"]["metadata"]["labels"]
    assert manage["spec"]["publishNotReadyAddresses"] and "publishNotReadyAddresses" not in traffic["spec"]


def test_the_image_finds_a_driver_that_gke_mounts():
    assert re.search(r"^ENV LD_LIBRARY_PATH=\S*/usr/local/nvidia/lib64", (DEPLOY / "Dockerfile").read_text(), re.M)
