"""`enginehouse runtime`."""

from runtime_service.service import serve
from runtime_service.settings import RuntimeSettings
from service_core.rpc.server import run
from service_core.settings import read_settings

if __name__ == "__main__":
    run(serve, read_settings(RuntimeSettings, "enginehouse runtime", listen="127.0.0.1:50062"))
