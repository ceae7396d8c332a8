"""The SDK against real services."""

import asyncio
import hashlib
import shutil
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import enginehouse
from enginehouse.downloads import Download, check_unmixed
from enginehouse.files import Upload
from enginehouse.v1.common_pb2 import FileChunk
from enginehouse.values import ArtifactFile
from tests.runtime.support import ENDLESS, LONG_CONTEXT, cut_short

GREEDY = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}


def test_tokens_and_logits_equal_those_of_transformers(client, serve):
    import torch

    from tests.support.tiny_models import reference_model

    served, prompt = serve(), [5, 60, 70, 80]
    result = client.generate(served.name, prompt, context_logits=True, generation_logits=True, **GREEDY)
    with torch.no_grad():
        logits = reference_model(served.folder)(torch.tensor([prompt + result.token_ids])).logits[0].numpy()
    assert result.token_ids == logits[3:-1].argmax(-1).tolist()
    np.testing.assert_allclose(result.context_logits, logits[:4], atol=1e-4)
    np.testing.assert_allclose(result.generation_logits, logits[3:-1], atol=1e-4)
    assert (result.finish_reason, result.summary.artifact) == ("length", served.artifact.digest)


def test_logits_beyond_the_message_limit_arrive_whole_and_in_order(client, serve):
    name, prompt = serve(config={"vocab_size": 8000}).name, list(range(10, 410))
    logits = client.generate(name, prompt, max_tokens=1, context_logits=True).context_logits
    assert logits.shape == (400, 8000)
    for end in (1, 200, 400):
        row = client.generate(name, prompt[:end], max_tokens=1, generation_logits=True).generation_logits[0]
        np.testing.assert_allclose(logits[end - 1], row, atol=1e-4)


def test_a_sequence_without_tokens_has_logits_without_rows(client, serve):
    name = serve().name
    usual = client.generate(name, "a", generation_logits=True, **GREEDY)
    at_once = {"temperature": 0, "end_ids": usual.token_ids[:1]}
    result = client.generate(name, "a", generation_logits=True, **at_once)
    assert result.token_ids == []
    for logits in (result.generation_logits, result.sequences[0].generation_logits):
        np.testing.assert_array_equal(logits, usual.generation_logits[:0], strict=True)
    assert client.generate(name, "a", **at_once).generation_logits is None


def test_every_way_of_asking_gives_the_same_answer(client, serve):
    name, prompts = serve().name, ["one", "two and two", "3"]
    expected = [client.generate(name, prompt, **GREEDY).text for prompt in prompts]
    assert len(set(expected)) == 3
    assert [result.text for result in client.generate_many(name, prompts, concurrency=2, **GREEDY)] == expected
    assert "".join(delta.text for delta in client.stream(name, prompts[0], **GREEDY)) == expected[0]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda prompt: client.generate(name, prompt, **GREEDY).text, prompts)) == expected

    async def ask():
        async with enginehouse.AsyncClient(client.builder_address, client.runtime_address) as other:
            results = await asyncio.gather(*(other.generate(name, prompt, **GREEDY) for prompt in prompts))
            assert [result.text for result in results] == expected
            assert "".join([delta.text async for delta in other.stream(name, prompts[1], **GREEDY)]) == expected[1]
            assert client.generate(name, prompts[2], **GREEDY).text == expected[2]  # as in a notebook
            with pytest.raises(enginehouse.Error, match="absent"):
                await other.generate("absent", "x")

    asyncio.run(ask())


def test_template_variables_reach_the_chat_template(client, serve):
    import transformers

    served, messages = serve(), [{"role": "user", "content": "Hi"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(served.folder)
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=False, return_dict=True)["input_ids"]
    chat = {"messages": messages, "template_variables": {"add_generation_prompt": False}}
    assert client.tokenize(served.name, **chat) == expected != client.tokenize(served.name, messages=messages)
    assert client.generate(served.name, max_tokens=1, **chat).summary.prompt_tokens == len(expected)
    with pytest.raises(enginehouse.Error, match="`template_variables` cannot be"):
        client.generate(served.name, messages=messages, template_variables={"when": object()})


def test_several_sequences_are_kept_apart(client, serve):
    result = client.generate(serve().name, "a", n=3, temperature=2, seed=1, max_tokens=6, ignore_eos=True, logprobs=0)
    assert len({tuple(sequence.token_ids) for sequence in result.sequences}) == 3
    for sequence in result.sequences:
        assert [entry.token_id for entry in sequence.logprobs] == sequence.token_ids
        assert sequence.cumulative_logprob == pytest.approx(sum(entry.logprob for entry in sequence.logprobs), abs=1e-4)


def test_one_request_of_a_session_can_be_cancelled_or_fail_alone(client, serve):
    name = serve(config=LONG_CONTEXT).name
    with client.session() as session:
        doomed = session.submit(name, "long", **ENDLESS)
        spared, bad = session.submit(name, "short", **GREEDY), session.submit(name, [10**6])
        session.cancel(doomed)
        results = {result.request_id: result for result in session.results()}
    assert results[doomed].finish_reason == "cancelled"
    assert results[spared].token_ids == client.generate(name, "short", **GREEDY).token_ids
    assert results[bad].summary.error.code is grpc.StatusCode.INVALID_ARGUMENT


def test_generate_many_raises_or_keeps_failures(client, serve):
    name, prompts = serve().name, ["a", [], {"prompt": "a", "max_tokens": 2}]
    with pytest.raises(enginehouse.Error, match="empty"):
        client.generate_many(name, prompts, **GREEDY)
    whole, failed, short = client.generate_many(name, prompts, raise_errors=False, **GREEDY)
    assert (failed.summary.error.code, short.token_ids) == (grpc.StatusCode.INVALID_ARGUMENT, whole.token_ids[:2])


def test_leaving_a_stream_frees_its_request(client, serve):
    with cut_short(client, serve) as name:
        for _ in client.stream(name, "a", **ENDLESS):
            break


@pytest.mark.slow
def test_a_path_that_the_builder_may_not_read_is_uploaded(source, serve, tmp_path):
    from enginehouse.launch import start_all

    folder, sent = source("llama"), []
    (builder,) = start_all({"builder": {"home": tmp_path, "listen": "127.0.0.1:0"}}, tmp_path)

    async def build():
        async with enginehouse.AsyncClient(builder.address, builder.address) as other:
            with pytest.raises(enginehouse.Error, match="allowed"):
                await other.build(folder, upload=False)
            with pytest.raises(enginehouse.Error, match=r"Cannot read .*missing"):
                await other.build(tmp_path / "missing")
            job = await other.build(folder, dtype="float32", verify=False, on_upload=lambda *done: sent.append(done))
            return await job.wait()

    try:
        artifact = asyncio.run(build())
    finally:
        builder.stop()
    assert (artifact.name, artifact.files) == (folder.name, serve().artifact.files)
    assert sent[-1] == (sum(file.stat().st_size for file in folder.iterdir()),) * 2


def test_an_upload_leaves_out_a_trainers_state_and_follows_links(tmp_path):
    (tmp_path / "m/checkpoint-500").mkdir(parents=True)
    for name in ("blob", "m/.hidden", "m/optimizer.pt", "m/checkpoint-500/model.safetensors"):
        (tmp_path / name).write_bytes(b"data")
    (tmp_path / "m/model.safetensors").symlink_to(tmp_path / "blob")
    for name in ("m/empty", "m/.metadata", "m/.zarray"):
        (tmp_path / name).touch()
    chunks = [(chunk.path, chunk.data) for chunk in Upload.of_path(tmp_path / "m").chunks()]
    assert chunks == [(".metadata", b""), (".zarray", b""), ("empty", b""), ("model.safetensors", b"data")]


@pytest.mark.parametrize("named", ["", "adapter_config.json", "adapter_model.safetensors"])
def test_a_peft_adapter_is_sent_as_its_pair_of_files(tmp_path, named):
    for name in ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin", "tokenizer.json"):
        (tmp_path / name).write_bytes(b"data")
    sent = [chunk.path for chunk in Upload.of_path(tmp_path / named).chunks()]
    assert sent == ["adapter_config.json", "adapter_model.safetensors"]


def test_pull_writes_the_files_that_the_artifact_lists(client, serve, tmp_path):
    artifact = client.pull(serve().name, tmp_path / "all")
    found = {path.relative_to(tmp_path / "all").as_posix(): path for path in tmp_path.rglob("*") if path.is_file()}
    digests = {name: f"sha256:{hashlib.sha256(path.read_bytes()).hexdigest()}" for name, path in found.items()}
    assert digests == {file.path: file.digest for file in artifact.files}
    client.pull(artifact.reference, tmp_path / "part", paths=["tokenizer"])
    assert [path.name for path in (tmp_path / "part").iterdir()] == ["tokenizer"]


def test_pull_refuses_a_folder_that_would_mix_two_artifacts(client, serve, tmp_path):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    (tmp_path / "notes.txt").write_text("mine")
    client.pull(serve("t5").name, tmp_path)
    client.pull(serve("t5").name, tmp_path)
    before = contents()
    with pytest.raises(enginehouse.Error, match=r"checkpoint/decoder/config\.json") as caught:
        client.pull(serve().name, tmp_path)
    assert (caught.value.reason, contents()) == ("FOLDER_IN_USE", before)


@pytest.mark.parametrize("left", ["engine/rank0.engine", "checkpoint/rank1", "checkpoint/rank0", "defaults.json"])
def test_what_a_partial_pull_leaves_must_be_the_same_artifacts(tmp_path, left):
    digest = f"sha256:{hashlib.sha256(b'new').hexdigest()}"
    files = [ArtifactFile(path, digest, 3) for path in ("tokenizer/a", "checkpoint/rank0", "defaults.json")]

    def write(name, data):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)

    for name, data in {"tokenizer/a": b"old", "tokenizer/.DS_Store": b"", "checkpoint/rank0": b"new"}.items():
        write(name, data)
    check_unmixed(tmp_path, files, files[:1])
    write(left, b"old")
    with pytest.raises(enginehouse.Error, match=f"not this artifact's: {left}. Pull"):
        check_unmixed(tmp_path, files, files[:1])


def test_a_folder_with_both_checkpoint_layouts_is_not_imported(client, serve, tmp_path):
    client.pull(serve("t5").name, tmp_path / "t5")
    client.pull(serve().name, tmp_path / "llama")
    shutil.copytree(tmp_path / "t5/checkpoint", tmp_path / "llama/checkpoint", dirs_exist_ok=True)
    with pytest.raises(enginehouse.Error, match="holds two models"):
        client.build(tmp_path / "llama/checkpoint", "mixed", tokenizer=tmp_path / "llama/tokenizer").wait()


def test_a_damaged_download_leaves_the_folder_as_it_was(tmp_path):
    (tmp_path / "a").write_bytes(b"old")
    digest = f"sha256:{hashlib.sha256(b'new').hexdigest()}"
    download = Download(tmp_path, [ArtifactFile("a", digest, 3), ArtifactFile("b", digest, 3)])
    download.write(FileChunk(path="a", data=b"new"))
    download.write(FileChunk(path="b", data=b"nEw"))
    with pytest.raises(enginehouse.Error, match="b does not match"):
        download.commit()
    download.close()
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a": b"old"}
    with pytest.raises(enginehouse.Error, match="outside"):
        Download(tmp_path, [ArtifactFile("../a", digest, 3)])


def test_a_failed_build_raises_its_cause(client, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "unheard-of"}')
    job = client.build(tmp_path, "unheard-of")
    with pytest.raises(enginehouse.Error) as caught:
        job.wait()
    assert (job.get().state, job.get().error.reason) == ("failed", caught.value.reason)
    assert job.id in [build.id for build in client.list_builds("failed")]


@pytest.mark.slow
def test_local_says_why_a_service_did_not_start(tmp_path, monkeypatch):
    (tmp_path / "msgspec.py").write_text("raise SystemExit('imported from the current folder')")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(enginehouse.Error, match=r"runtime did not start.*no-such-setting"):
        enginehouse.local(tmp_path, runtime={"no_such_setting": 1})
