import os
import pickle

import pytest
import torch
from safetensors.torch import save_file

from model_formats.tensor_files import LazyTensor, concatenate, open_tensors
from model_formats.tensor_files.buffers import BufferFile
from model_formats.tensor_files.pickles import read_pickle
from service_core.errors import ServiceError
from service_core.textfiles import read_json

WRITERS = {
    "model.safetensors": lambda state, path: save_file({k: v.contiguous().clone() for k, v in state.items()}, path),
    "zipped.bin": torch.save,
    "flat.bin": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
}


def varied_tensors():
    base = torch.arange(24.0).reshape(4, 6)
    return {
        "odd": torch.tensor([1, 2, 3], dtype=torch.uint8),
        "base": base,
        "strided": base.t()[1:, 1:],
        "bf16": base.bfloat16(),
        "parameter": torch.nn.Parameter(base.half()),
        "scalar": torch.tensor(3),
        "empty": torch.zeros(0, 3),
    }


def reason_of(action, *args):
    with pytest.raises(ServiceError) as caught:
        action(*args)
    return caught.value.reason


@pytest.mark.parametrize("name", WRITERS)
def test_tensors_come_back_as_saved(name, tmp_path):
    state = varied_tensors()
    if name != "flat.bin":
        state["fp8"] = state["base"].to(torch.float8_e4m3fn)
    WRITERS[name](state, tmp_path / name)
    found = open_tensors(tmp_path / name)
    assert found.keys() == state.keys()
    for key, tensor in state.items():
        assert (found[key].shape, found[key].dtype) == (tensor.shape, tensor.dtype)
        assert torch.equal(found[key].read().float(), tensor.float())


@pytest.mark.parametrize("name", WRITERS)
def test_unusable_files_are_named(name, tmp_path):
    path = tmp_path / name
    assert reason_of(open_tensors, path) == "FILE_NOT_FOUND"
    WRITERS[name](varied_tensors(), path)
    whole = path.read_bytes()
    for size in (0, 5, len(whole) - 30):
        path.write_bytes(whole[:size])
        assert reason_of(open_tensors, path) == "FILE_TRUNCATED"
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n")
    assert reason_of(open_tensors, path) == "GIT_LFS_POINTER"


@pytest.mark.parametrize("save", [torch.save, lambda state, path: path.write_bytes(pickle.dumps(state))])
def test_a_pickle_that_names_code_is_refused_and_not_run(save, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    save({"weight": MakesFolder()}, tmp_path / "model.bin")
    assert reason_of(open_tensors, tmp_path / "model.bin") == "UNSAFE_PICKLE"
    assert not (tmp_path / "ran").exists()


def test_views_know_their_shape_without_reading():
    reads = []
    base = torch.arange(24.0).reshape(4, 6)
    lazy = LazyTensor((4, 6), torch.float32, lambda: reads.append(1) or base)
    derived = concatenate([lazy.chunk(2, 1)[1], lazy[:, :1]], -1).transpose().reshape(2, -1).to(torch.float16)
    assert (derived.shape, derived.dtype, reads) == ((2, 8), torch.float16, [])
    assert torch.equal(derived.read(), torch.cat([base[:, 3:], base[:, :1]], 1).t().reshape(2, 8).half())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_files_in_any_usual_encoding(encoding, tmp_path):
    (tmp_path / "config").write_bytes('{\r\n "name": "é"\r\n}\r\n'.encode(encoding))
    assert read_json(tmp_path / "config") == {"name": "é"}


@pytest.mark.parametrize("content", [b"", b"[1]", b'{"a": ', b'{"a": "\xe9"}'])
def test_malformed_text_files_are_named(content, tmp_path):
    (tmp_path / "config").write_bytes(content)
    assert reason_of(read_json, tmp_path / "config") == "FILE_MALFORMED"


def test_an_enum_member_pickled_by_name_is_read_and_no_other_attribute():
    def read(owner, name):
        data = b"cbuiltins\ngetattr\n(c" + owner + b"\nV" + name + b"\ntR."
        return read_pickle(BufferFile(memoryview(data)), "file", ["formats"])

    member = read(b"formats\nLayout", b"__class__")
    assert (member.name, member.args) == ("formats.Layout", ("__class__",))
    assert reason_of(read, b"collections\nOrderedDict", b"__class__") == "UNSAFE_PICKLE"
