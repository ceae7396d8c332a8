"""`enginehouse builder`: the builder's API and, unless told otherwise, a worker."""

from builder_service.service import serve
from builder_service.settings import BuilderSettings
from service_core.rpc.server import run
from service_core.settings import read_settings

if __name__ == "__main__":
    run(serve, read_settings(BuilderSettings, "enginehouse builder", listen="127.0.0.1:50061"))
