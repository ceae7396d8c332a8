"""`enginehouse worker`: runs builds from a queue that other processes fill."""

import functools

from builder_service.service import serve
from builder_service.settings import BuilderSettings
from service_core.rpc.server import run
from service_core.settings import read_settings

if __name__ == "__main__":
    run(functools.partial(serve, api=False), read_settings(BuilderSettings, "enginehouse worker"))
