import gc
import os
import shutil
import signal
import sys
import tempfile
import zlib
from pathlib import Path

import pytest

# Set before torch is imported, and inherited by the services: tiny models only lose by sharing out their work.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
# transformers is the truth as it is installed, without kernels from the hub.
os.environ.setdefault("USE_HUB_KERNELS", "0")
# Without a GPU, Triton's interpreter runs the kernels. Triton reads this when it is first imported.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("TRITON_INTERPRET", "1")
# A developer's own settings must not point tests at a real store or server.
for name in [name for name in os.environ if name.startswith("ENGINEHOUSE_") and "_TEST" not in name]:
    del os.environ[name]
# The suite starts hundreds of processes, and without cached bytecode each would compile the project again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# Full collections over the objects of torch and transformers would take a tenth of the suite's time.
gc.set_threshold(50_000, 20, 100)
# A shell's background job ignores Ctrl-C, and so would every process that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest.register_assert_rewrite("tests.support")
pytest_plugins = ["tests.support.services", "tests.trtllm.services"]


@pytest.fixture(scope="session", autouse=True)
def own_temporary_folder(tmp_path_factory):
    """An executor leaves logits in files for the runtime to delete, and many tests drive one without a runtime."""
    # Asked first, so that pytest's own folder stays outside and outlasts the run.
    tmp_path_factory.getbasetemp()
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        # PostgreSQL runs as another user.
        Path(folder).chmod(0o711)
        patch.setattr(tempfile, "tempdir", folder)
        yield


def pytest_runtest_setup(item):
    # A test draws the same numbers whatever ran before it, and not another test's.
    if loaded := sys.modules.get("torch"):
        loaded.default_generator.manual_seed(zlib.crc32(item.nodeid.encode()))
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


def pytest_collection_finish():
    if os.environ.get("TRITON_INTERPRET") == "1" and "triton" in sys.modules:
        from tests.support.triton_interpreter import patch_once_a_launch

        patch_once_a_launch()
    # Each verification collects garbage, which takes a third of a second while the libraries' objects count.
    gc.freeze()


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    """Freeze also what a file's tests have imported and cached."""
    if nextitem is None or nextitem.path != item.path:
        gc.collect()
        gc.freeze()
