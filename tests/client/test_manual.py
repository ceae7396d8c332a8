"""The examples of the README and of docs/, as written, in a folder where their models' names lead to tiny ones."""

import json
import re
import shutil
import signal
from contextlib import ExitStack, nullcontext

import numpy as np
import pytest

import enginehouse
from tests.client.manual import ROOT, Reader, blocks, is_left_out

pytestmark = pytest.mark.slow

TUTORIAL = ROOT / "docs/tutorial.md"
SAMPLES = ROOT / "tests/data/checkpoints"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The examples that need another project's client, by the module or program.
TOOLS = ("openai", "tritonclient", "grpcurl")


def runnable(page):
    return [block for block in blocks(page) if not all(map(is_left_out, block[1].splitlines()))]


def case(page):
    code = "".join(code for _, code in runnable(page))
    marks = [pytest.mark.tools] if any(tool in code for tool in TOOLS) else []
    # These start services of their own.
    marks += [pytest.mark.slow] if re.search(r"enginehouse (run|export|verify)|enginehouse\.nemo", code) else []
    return pytest.param(page, id=page.name, marks=marks)


PAGES = [case(page) for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if runnable(page)]


@pytest.fixture(scope="module")
def pooled_sources(tmp_path_factory):
    from tests.pooling.tiny import tiny, with_modules

    return with_modules(tiny("bert", tmp_path_factory.mktemp("embeds"))), tiny(
        "bert", tmp_path_factory.mktemp("ranks"), 1
    )


@pytest.fixture
def folder(source, pooled_sources, tmp_path, monkeypatch):
    """A relative path that exists is taken before the hub id that reads the same."""
    links = {
        "docs": ROOT / "docs",
        CHAT_MODEL: source("llama"),
        "sentence-transformers/all-MiniLM-L6-v2": pooled_sources[0],
        "cross-encoder/ms-marco-MiniLM-L6-v2": pooled_sources[1],
        "HuggingFaceTB/SmolLM2-135M": source("llama", seed=1),
        "wmt19.en-de": SAMPLES / "fairseq_args",
        **dict.fromkeys(["llama.nemo", "nemotron.nemo"], SAMPLES / "llama/torch_dist.nemo"),
        **dict.fromkeys(["billing.nemo", "table.nemo"], SAMPLES / "llama/ptuning.nemo"),
        "support.nemo": SAMPLES / "llama/lora_all.nemo",
    }
    for name, target in links.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).symlink_to(target)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def point_at(monkeypatch, **places):
    for name, place in places.items():
        monkeypatch.setenv(f"ENGINEHOUSE_{name.upper()}", str(place))


@pytest.fixture
def reader(client, source, serve, folder, monkeypatch):
    """What a page takes for granted: running services, the files that it names, and `smol`."""
    import peft

    from tests.support.tiny_models import reference_model

    model = reference_model(source("llama"))
    peft.get_peft_model(reference_model(source("llama")), peft.LoraConfig(r=4)).save_pretrained("adapter")
    np.save("tables.npy", np.ones((2, 4, 64), np.float32))
    (folder / "prompts.jsonl").write_text('"Hello"\n')
    point_at(monkeypatch, builder=client.builder_address, runtime=client.runtime_address, home=client.home)
    monkeypatch.setattr(enginehouse, "local", lambda *_, **__: nullcontext(client), raising=False)
    before = {served.name for served in client.list_models()}
    addresses = {"127.0.0.1:50061": client.builder_address, "127.0.0.1:50062": client.runtime_address}
    addresses["127.0.0.1:8000"] = client.runtime.addresses["http"]
    names = {"client": client, "model": model, "article": "The fox jumps.", "rows": np.ones((2, 64))}
    yield Reader(lambda *_: None, addresses, **names)
    for name in {served.name for served in client.list_models()} - before:
        client.unload(name, adapters="drop")


def provide(client, source, code):
    """Serve the models that a page uses without building them."""
    for name, family in {"smol": "llama", "summariser": "bart", "policy": "llama"}.items():
        if re.search(rf"\b{name}\b", code):
            limits = {"max_beam_width": 4, "max_lora_rank": 16, "max_virtual_tokens": 32}
            artifact = client.build(source(family), name, dtype="float32", verify=False, **limits).wait()
            client.load(name)
            if f"{name}:v2" in code:
                client.build(source(family, seed=1), f"{artifact.name}:v2", verify=False, **limits).wait()


@pytest.mark.parametrize("page", [page for page in PAGES if page.values != (TUTORIAL,)])
def test_a_pages_examples_run(page, client, source, request):
    code = "".join(code for _, code in runnable(page))
    for tool in TOOLS:
        if tool in code and not shutil.which(tool):
            pytest.importorskip(tool)
    reader = request.getfixturevalue("reader")
    provide(client, source, code)
    for block in runnable(page):
        reader.read(*block)


def test_the_tutorial_prints_what_it_shows(lone_cli, folder, monkeypatch):
    with ExitStack() as running:

        def start_services(*flags):
            running.close()
            up = lone_cli.start("up", *flags, "--builder=127.0.0.1:0", "--runtime=127.0.0.1:0", "--json", stderr=None)
            running.enter_context(up)
            running.callback(up.send_signal, signal.SIGINT)
            point_at(monkeypatch, **json.loads(up.stdout.readline()))

        reader = Reader(start_services)
        for block in blocks(TUTORIAL):
            reader.read(*block)
    assert not any(path.is_file() for path in (folder / "state/store/blobs").rglob("*"))
