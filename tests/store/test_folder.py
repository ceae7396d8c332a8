import pytest

from service_core.errors import InvalidArgument
from service_core.store import Store
from service_core.store.references import Pinned, Tag, parse_reference
from tests.store.contract import StoreContract

_DIGEST = "sha256:" + "a" * 64


class TestFolder(StoreContract):
    @pytest.fixture
    def open_store(self, tmp_path):
        return lambda: Store(str(tmp_path / "store"), tmp_path / "cache")


def test_references():
    assert parse_reference("smol") == Tag("smol", "latest")
    assert parse_reference("Smol-2.1:v_2") == Tag("Smol-2.1", "v_2")
    assert parse_reference(f"smol@{_DIGEST}") == Pinned("smol", _DIGEST)


@pytest.mark.parametrize(
    "text", ["", "../x", "a/b", ".x", "a:", "a:b:c", "a\n", "é", "a@sha256:1", f"@{_DIGEST}", "a" * 129]
)
def test_bad_references(text):
    with pytest.raises(InvalidArgument):
        parse_reference(text)
