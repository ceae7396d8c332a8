"""A quick run of the fuzzer, and damage of kinds that it would seldom hit on."""

import base64
import json
import pickle
import sys
import tarfile
from collections import OrderedDict

import pytest

from builder_service.sources.vocabulary.byte_level import TiktokenOptions, convert_gpt2, convert_tiktoken
from model_formats.nemo.archive import open_archive
from model_formats.nemo.weights import read_weights
from model_formats.tensor_files.buffers import BufferFile
from model_formats.tensor_files.pickles import read_pickle
from model_formats.tensor_files.safetensors_file import read_safetensors
from service_core.textfiles import parse_json, parse_yaml
from tests.fuzz.campaign import fuzz, outcome
from tests.fuzz.targets import TARGETS
from tests.store.contract import write_files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")


@pytest.mark.parametrize("target", TARGETS)
def test_a_damaged_sample_is_read_or_refused_by_name(target, tmp_path):
    outcomes, faults = fuzz(target, tmp_path, range(TARGETS[target]))
    assert not faults, "\n".join(faults)
    assert outcomes.keys() - {"read"}


def doubled(kind, times):
    value = kind()
    for _ in range(times):
        value = kind([value, value])
    return value


def filled_after_sharing(times):
    """Each list gets two references to the next one while that is still empty."""
    steps = (b"h%c(]q%ch%ce0" % (level, level + 1, level + 1) for level in range(times))
    return b"]q\x00" + b"".join(steps) + b"."


PICKLES = {
    "a key of 2**60 values": b"}" + pickle.dumps(doubled(tuple, 60), 2)[2:-1] + b"Ns.",
    "a key a million deep": b"})" + b"\x85" * 10**6 + b"Ns.",
    "a list of 2**60 values": pickle.dumps(doubled(list, 60)),
    "a list filled late": filled_after_sharing(60),
    "a list filled late in a record": b"cown\nKind\n)R" + filled_after_sharing(60)[:-1] + b"b.",
    "many copies": b"ctorch\nSize\nq\x00(" + b"N" * 10**5 + b"l\x85q\x01" + b"h\x00h\x01R" * 10**5 + b".",
    "a number too long to print": pickle.dumps({"layers": 10**5000}),
}


@pytest.mark.parametrize("name", PICKLES)
def test_a_small_pickle_cannot_stand_for_endless_work(name):
    assert outcome(lambda: str(read_pickle(BufferFile(memoryview(PICKLES[name])), "a", ["own"]))) == "FILE_DAMAGED"


def test_a_pickle_may_share_its_values_as_checkpoints_do():
    shared = {"betas": (0.9, 0.999), "names": [f"layers.{index}.weight" for index in range(20)]}
    state = OrderedDict((f"layers.{index}.weight", shared) for index in range(10_000))
    assert read_pickle(BufferFile(memoryview(pickle.dumps(state, 2))), "a") == state


@pytest.mark.parametrize("form", ["[*a{0}, *a{0}]", "{{<<: [*a{0}, *a{0}]}}"])
def test_yaml_aliases_are_bounded(form):
    lines = ["a0: &a0 {x: 1}", *(f"a{level + 1}: &a{level + 1} {form.format(level)}" for level in range(60))]
    assert parse_yaml("\n".join(lines[:2]), "a")["a1"] in ({"x": 1}, [{"x": 1}] * 2)
    assert outcome(lambda: str(parse_yaml("\n".join(lines), "a"))) == "FILE_MALFORMED"


@pytest.mark.parametrize(
    ("parse", "text"),
    [(parse_yaml, "a: !!bool b"), (parse_yaml, "&a [*a]"), (parse_yaml, r'"\ud800"'), (parse_json, r'{"\uD800": 1}')],
)
def test_text_that_parses_into_nothing_usable_is_named(parse, text):
    assert outcome(lambda: parse(text, "a")) == "FILE_MALFORMED"
    assert parse_json(r'"\ud83d\ude00"', "a") == "😀"


@pytest.mark.parametrize("shape", [[0, 2**70], [0, 2**40, 2**40], [0] * 1000])
def test_an_empty_tensor_of_an_impossible_shape_is_named(shape):
    index = json.dumps({"a": {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}}).encode()
    data = memoryview(len(index).to_bytes(8, "little") + index)
    assert outcome(lambda: read_safetensors(data, "a")["a"].read()) == "FILE_DAMAGED"


def test_a_tar_of_endless_long_names_is_named(tmp_path):
    link = tarfile.TarInfo("x" * 200).tobuf(tarfile.GNU_FORMAT)
    (tmp_path / "a.nemo").write_bytes(link[:1024] * 5000 + link)
    assert outcome(lambda: open_archive(tmp_path / "a.nemo")) == "FILE_DAMAGED"


def test_a_small_checkpoint_cannot_stack_millions_of_tensors(tmp_path):
    shape, key = [2048, 2048, 1], "model_weights/model.decoder.layers.mlp.experts.experts.linear_fc1.weight"
    header = json.dumps({"shape": shape, "chunks": shape, "dtype": "<f2"}).encode()
    backend = b'{"sharded_backend": "zarr"}'
    write_files(
        tmp_path, {"model_weights/metadata.json": backend, f"{key}/.zarray": header, f"{key}/0.0.0": bytes(2**23)}
    )
    assert outcome(lambda: read_weights(open_archive(tmp_path))) == "ARCHIVE_TOO_LARGE"


@pytest.mark.parametrize(
    ("piece", "options"),
    [(b"a" * 10**6, {}), (b"<s>", {}), (b"ab", {"pattern": "("})],
    ids=["long", "special", "pattern"],
)
def test_tiktoken_ranks_that_would_hang_or_shift_ids_are_named(piece, options):
    pieces = [*(bytes([byte]) for byte in range(256)), piece]
    text = json.dumps(
        [{"rank": rank, "token_bytes": base64.b64encode(one).decode()} for rank, one in enumerate(pieces)]
    )
    assert outcome(lambda: convert_tiktoken(text, "a", TiktokenOptions(**options))) == "INVALID_TOKENIZER"


@pytest.mark.parametrize("token", [0, 2**31])
def test_a_vocabulary_with_a_repeated_or_distant_id_is_named(token):
    assert outcome(lambda: convert_gpt2({"a": 0, "b": token}, "", "a")) == "INVALID_TOKENIZER"
