"""What a build makes of a tower that it cannot take, and what verification catches."""

import re
import shutil
import weakref
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from builder_service.convert import plan_conversion
from builder_service.verify import gate
from builder_service.verify.published import Question, check_published
from builder_service.verify.reference import Original
from model_formats.pictures.processor import Processor
from model_formats.pictures.settings import read_pictures
from model_formats.spec.tower import read_tower_spec
from service_core.errors import FailedPrecondition, InvalidArgument
from service_core.options.build import BuildOptions
from service_core.settings import Settings
from tests.convert.helpers import edit_json, edit_weights
from tests.pictures.running import Built
from tests.pictures.tiny import picture, write_source

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def gemma3(tmp_path_factory):
    return write_source("gemma3", tmp_path_factory.mktemp("gemma3"))


def _drop_projector(tensors):
    del tensors[next(name for name in tensors if "mm_input_projection" in name)]


def _processor(**settings):
    return lambda folder: edit_json(folder / "preprocessor_config.json", **settings)


@pytest.mark.parametrize(
    ("damage", "options", "why"),
    [
        (lambda folder: (folder / "preprocessor_config.json").unlink(), {}, "no preprocessor_config.json"),
        (lambda folder: (folder / "preprocessor_config.json").write_text("{"), {}, "config.json is not valid JSON"),
        (lambda folder: edit_weights(folder, _drop_projector), {}, "missing: .*mm_input_projection"),
        (lambda folder: edit_json(folder / "config.json", image_token_index=9999), {}, "id 9999"),
        (_processor(do_pan_and_scan=True), {}, "do_pan_and_scan"),
        (_processor(image_processor_type="RemoteImageProcessor"), {}, "RemoteImageProcessor"),
        (lambda folder: None, {"backend": "trtllm"}, "trtllm"),
        (lambda folder: None, {"text_only": True}, "text_only"),
    ],
)
def test_a_tower_that_cannot_be_served_leaves_the_text_half_and_a_note(gemma3, tmp_path, damage, options, why):
    damage(source := shutil.copytree(gemma3, tmp_path / "source"))
    conversion = plan_conversion(source, BuildOptions(**options))
    conversion.write(artifact := tmp_path / "artifact")
    assert re.search(f"takes no pictures, since .*{why}", " ".join(conversion.notes))
    assert read_pictures(artifact / "tokenizer") is None and read_tower_spec(artifact / "checkpoint") is None


def test_a_tower_is_written_without_holding_all_of_it(gemma3, tmp_path):
    source, copies, most = plan_conversion(gemma3, BuildOptions()).source, [], []

    def copied(tensor):
        most.append(sum(each() is not None for each in copies))
        copies.append(weakref.ref(copy := tensor.clone()))
        return copy

    source.write_tower(tmp_path, {name: each.map(copied) for name, each in source.tensors.items()})
    written, stored = load_file(tmp_path / "tower/tower.safetensors"), load_file(gemma3 / "model.safetensors")
    assert len(written) > 30 and max(most) <= 1
    assert all(each.equal(stored[name]) for name, each in written.items())


def test_a_published_artifact_is_verified_again_with_its_picture(client, gemma3):
    artifact = client.build(gemma3, "sees-again", verify=False, max_seq_len=112).wait()
    store = Settings(home=Path(client.home)).open_store()
    question = Question(prompt=[], max_tokens=2, source=None, merge_lora=None, backend="auto", device="cpu")
    report = check_published(store, Path(client.home), store.artifacts.get(artifact.reference), question, print)
    assert report.passed, report.problem
    assert "a made-up picture" in str(report)


def _scale_projector(artifact):
    tensors = load_file(path := artifact / "checkpoint/tower/tower.safetensors")
    save_file({name: each * (1.1 if "mm_input_projection" in name else 1) for name, each in tensors.items()}, path)


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (_scale_projector, "in a picture"),
        (lambda folder: edit_json(folder / "checkpoint/tower/tower.json", bidirectional_layers=[]), "in a picture"),
        (lambda folder: edit_json(folder / "tokenizer/pictures.json", closing="<end>"), "transformers' processor"),
    ],
)
def test_verification_refuses_what_only_a_picture_shows(gemma3, tmp_path, damage, complaint):
    built = Built(gemma3, tmp_path / "artifact", max_seq_len=88)
    damage(built.folder)
    original = Original(gemma3, None, built.conversion.source.text_references.pretrained)
    with pytest.raises(FailedPrecondition, match=complaint):
        gate.verify(built.subject, original, None, lambda _: None)


def test_a_shape_that_the_processor_refuses_is_named_and_a_thin_one_keeps_its_axes(tmp_path):
    plan_conversion(write_source("qwen2_5_vl", tmp_path / "source"), BuildOptions()).write(tmp_path / "artifact")
    processor = Processor(tmp_path / "artifact" / "tokenizer")
    with pytest.raises(InvalidArgument, match="900 by 1 pixels"):
        processor.process(picture(0, 900, 1), tmp_path / "picture")
    processor.process(picture(0, 90, 3), tmp_path / "picture")
    _, height, width = load_file(tmp_path / "picture")["image_grid_thw"][0].tolist()
    assert width > 5 * height
