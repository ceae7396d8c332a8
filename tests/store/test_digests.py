import hashlib
import os

import pytest

from service_core.digests import digest_file


@pytest.mark.parametrize("size", [0, 1, 4 << 20, (4 << 20) + 1, 12 << 20])
def test_a_file_of_any_number_of_blocks_has_its_sha256(size, tmp_path):
    content, steps = os.urandom(size), []
    (tmp_path / "file").write_bytes(content)
    assert digest_file(tmp_path / "file", steps.append) == f"sha256:{hashlib.sha256(content).hexdigest()}"
    assert sum(steps) == size
