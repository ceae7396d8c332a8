"""Which backend builds or serves an artifact, and why."""

from collections.abc import Sequence

import msgspec

from model_executors import candidates
from model_executors.backend import Backend, Hindrance
from service_core.errors import FailedPrecondition, InvalidArgument
from service_core.hardware.machine import Machine
from service_core.hardware.target import Target
from service_core.options.build import BuildOptions
from service_core.options.load import LoadOptions
from service_core.store.manifest import Manifest


class Choice(msgspec.Struct, frozen=True):
    backend: str
    reason: str
    # For a build, what its engine is compiled for.
    target: Target | None = None


def build_candidates(options: BuildOptions) -> list[Backend]:
    """A build that names its GPU asks for an engine."""
    return [backend for backend in candidates(options.backend) if backend.runs_engine or options.engine.gpu is None]


def build_target(options: BuildOptions, machine: Machine) -> Target | None:
    """What such a build would be compiled for here, if its model allows; None if nothing would be compiled."""
    return next(filter(None, (backend.target(machine) for backend in build_candidates(options))), None)


def choose_build_backend(options: BuildOptions, obstacles: Sequence[str], machine: Machine) -> Choice:
    """`obstacles` are what keeps this model from being compiled."""
    passed: list[Hindrance] = []
    for backend in build_candidates(options):
        if not (hindrance := backend.build_hindrance(options, obstacles, machine)):
            target = backend.target(machine)
            return Choice(backend.name, _reason(backend, passed, target and f"this machine has {target}"), target)
        passed.append(hindrance)
    raise passed[0].refusal


def load_choices(manifest: Manifest, options: LoadOptions, machine: Machine) -> list[Choice]:
    """The backends that may serve the artifact here, best first. There is one at least."""
    choices: list[Choice] = []
    passed: list[Hindrance] = []
    for backend in candidates(options.backend):
        if hindrance := _load_hindrance(backend, manifest, options, machine):
            passed.append(hindrance)
        else:
            merit = f"the engine was compiled for this machine: {manifest.target}" if backend.runs_engine else None
            choices.append(Choice(backend.name, _reason(backend, passed, merit)))
    if choices:
        return choices
    if options.backend == "auto" and not manifest.native_can_serve:
        raise FailedPrecondition(
            "ENGINE_ONLY", f"Only this artifact's engine can serve it. {passed[0].refusal.message}"
        )
    raise passed[-1].refusal


def _load_hindrance(backend: Backend, manifest: Manifest, options: LoadOptions, machine: Machine) -> Hindrance | None:
    if not (backend.runs_engine or manifest.native_can_serve):
        cause = f"Only this artifact's engine can serve it, but backend={backend.name} was asked for"
        return Hindrance(cause, InvalidArgument("ENGINE_ONLY", cause))
    ranks = manifest.options.tp * manifest.options.pp
    if hindrance := backend.load_hindrance(options, manifest.target, ranks, machine):
        return hindrance
    if lacking := backend.unclaimed(options, speed_only=False):
        cause = "; ".join(f"{name} was asked for, and {why}" for name, why in lacking.items())
        message = f"backend={backend.name} cannot serve this artifact: {cause}"
        return Hindrance(cause, FailedPrecondition("ENGINE_MISMATCH", message))
    return None


def _reason(backend: Backend, passed: Sequence[Hindrance], merit: str | None) -> str:
    return "; ".join(hindrance.cause for hindrance in passed) or merit or f"backend={backend.name} was asked for"
