from typing import Annotated

from msgspec import Meta

from service_core.settings import ServerSettings


class RuntimeSettings(ServerSettings, frozen=True, kw_only=True):
    """Serves artifacts over gRPC."""

    pool: Annotated[str, Meta(description="The set of replicas whose models this one serves.")] = "default"
    http_listen: Annotated[str, Meta(description="HOST:PORT for the HTTP APIs. Off by default.")] = ""
    http_allowed_origins: Annotated[
        tuple[str, ...], Meta(description="Origins whose web pages may call the HTTP port (CORS); * for all.")
    ] = ()
    http_metrics: Annotated[
        bool, Meta(description="Serve the routers' metrics at /metrics of the HTTP port too, without a token.")
    ] = False
    require_model: Annotated[bool, Meta(description="Report ready only while a model is served.")] = False
    keep_versions: Annotated[
        int, Meta(ge=0, le=1000, description="Earlier versions to keep of each model and each adapter.")
    ] = 5
    max_requests: Annotated[
        int, Meta(ge=1, description="The most unfinished requests for one model; further ones are refused.")
    ] = 20_000
    max_backlog_bytes: Annotated[
        int, Meta(ge=1, description="The most output that is kept for a caller that has stopped reading.")
    ] = 64 << 20
    hang_seconds: Annotated[
        float, Meta(ge=1, description="A worker that makes no progress for this long is replaced.")
    ] = 300.0
    awake_bytes: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        Meta(description="Models sleep to keep each device's memory in use below this. By default, all that it has."),
    ] = None
    asleep_bytes: Annotated[
        Annotated[int, Meta(ge=0)] | None,
        Meta(description="Host memory for sleepers' weights and host tiers; others sleep on disk. By default, half."),
    ] = None
    turn_seconds: Annotated[
        float, Meta(ge=0, le=3600, description="How long a busy model keeps a device for which another waits.")
    ] = 5.0
