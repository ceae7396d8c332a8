from tests.native.conftest import device, oracle  # noqa: F401
