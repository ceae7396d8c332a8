"""`enginehouse worker`: runs builds from a queue that other processes fill."""

from builder_service.service import serve
from builder_service.settings import WorkerSettings
from service_core.rpc.server import run
from service_core.settings import read_settings

if __name__ == "__main__":
    run(serve, read_settings(WorkerSettings, "enginehouse worker"))
