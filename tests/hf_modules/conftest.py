import functools

import pytest
import transformers

from tests.hf_modules.shrinking import write_tiny


@pytest.fixture(autouse=True)
def _needs_version_5():
    if transformers.__version__.startswith("4."):
        pytest.skip("implementation=transformers needs transformers 5")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(model_type)` gives a folder and the library's model. They are shared: do not change them."""

    @functools.cache
    def tiny(model_type):
        folder = tmp_path_factory.mktemp(model_type)
        return folder, write_tiny(model_type, folder)

    return tiny
