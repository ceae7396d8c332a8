"""Which backend builds or serves an artifact, and why."""

from collections.abc import Sequence

import msgspec

from model_executors import candidates
from model_executors.backend import Backend, Hindrance
from service_core.errors import FailedPrecondition, InvalidArgument, ServiceError
from service_core.hardware.machine import Machine
from service_core.hardware.target import Target
from service_core.options.build import BuildOptions
from service_core.options.load import LoadOptions
from service_core.store.manifest import Manifest

# The reasons of errors that say nothing against the model, only against one backend's way of running it.
_SETBACKS = frozenset(
    {"COMPILE_FAILED", "COMPILE_OUT_OF_MEMORY", "ENGINE_FALLS_SHORT", "OUT_OF_MEMORY", "INVALID_LOAD_OPTIONS"}
    | {"ENGINE_LOAD_FAILED", "ENGINE_ERROR", "ENGINE_FAULT", "LOAD_FAILED", "RANK_FAILED"}
)


class Choice(msgspec.Struct, frozen=True):
    backend: str
    reason: str
    # For a build, what its engine is compiled for.
    target: Target | None = None
    # For a load, the backend to try if this one meets a setback.
    fallback: str | None = None

    def after(self, error: BaseException) -> "Choice | None":
        """The way back from a failed load, if there is one."""
        cause = setback(error)
        return Choice(self.fallback, f"{self.backend} could not load it: {cause}") if self.fallback and cause else None


def setback(error: BaseException) -> str | None:
    """The error in one line, if another backend might not meet it."""
    if not (isinstance(error, ServiceError) and error.reason in _SETBACKS):
        return None
    lines = error.message.splitlines()
    # The compiler's log, which such a message quotes, has its cause at the end.
    return " ".join(lines if len(lines) <= 3 else [lines[0], "...", *lines[-2:]])


def build_candidates(options: BuildOptions) -> list[Backend]:
    """A build that names its GPU asks for an engine. No engine takes a drafter."""
    if options.drafter and options.backend == "auto" and options.engine.gpu is None:
        return [backend for backend in candidates("auto") if not backend.runs_engine]
    return [backend for backend in candidates(options.backend) if backend.runs_engine or options.engine.gpu is None]


def engine_is_optional(options: BuildOptions) -> bool:
    return not all(backend.runs_engine for backend in build_candidates(options))


def build_target(options: BuildOptions, machine: Machine) -> Target | None:
    """What such a build would be compiled for here, if its model allows; None if nothing would be compiled."""
    return next(filter(None, (backend.target(machine) for backend in build_candidates(options))), None)


def choose_build_backend(options: BuildOptions, obstacles: Sequence[str], machine: Machine) -> Choice:
    """`obstacles` are what keeps this model from being compiled."""
    passed: list[Hindrance] = []
    for backend in build_candidates(options):
        if not (hindrance := backend.build_hindrance(options, obstacles, machine)):
            target = backend.target(machine)
            merit = f"this machine has {target}" if target else None
            return Choice(backend.name, _reason(backend, passed, merit), target)
        passed.append(hindrance)
    raise passed[0].refusal


def choose_load_backend(manifest: Manifest, options: LoadOptions, machine: Machine) -> Choice:
    choices: list[Choice] = []
    passed: list[Hindrance] = []
    for backend in candidates(options.backend):
        if hindrance := _load_hindrance(backend, manifest, options, machine):
            passed.append(hindrance)
        else:
            merit = f"the engine was compiled for this machine: {manifest.target}" if backend.runs_engine else None
            choices.append(Choice(backend.name, _reason(backend, passed, merit)))
    if choices:
        return msgspec.structs.replace(choices[0], fallback=choices[-1].backend if choices[1:] else None)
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
