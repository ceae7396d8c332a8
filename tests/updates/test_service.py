"""Updates and swaps through real gRPC and real processes."""

import contextlib
import os
import runpy
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import grpc
import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file

import enginehouse
from enginehouse import cuda_ipc, shared_memory
from enginehouse.state_dicts import lent_safetensors, safetensors
from enginehouse.v1 import runtime_pb2, runtime_pb2_grpc
from runtime_service.api.triton import kserve_pb2
from service_core.store import Store
from service_core.store.manifest import Origin
from tests.runtime.support import refused, runtime, steady_load
from tests.support.services import wait_until
from tests.support.tiny_models import reference_model

PROMPT = list(range(5, 45))
SMALL = {"device": "cpu", "kv_cache_tokens": 2048, "max_batch_size": 8}
GREEDY = {"max_tokens": 12, "temperature": 0, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(scope="module")
def models(source):
    """By the version that each is sent as. The first is the artifact's."""
    return {name: reference_model(source("llama", seed=seed)) for name, seed in (("", 2400), ("b", 2401), ("c", 2402))}


@pytest.fixture(scope="module")
def artifact(client, source):
    return client.build(source("llama", seed=2400), "updated", dtype="float32", verify=False).wait()


@contextlib.contextmanager
def loaded(client, artifact, **options):
    client.load("updated", artifact, **SMALL | options)
    try:
        yield client
    finally:
        client.unload("updated", adapters="drop")


@pytest.fixture(scope="module")
def runtimes(client, tmp_path_factory):
    """One home and pool, on a device that never has room for two. `start` adds to `started`."""
    home, started = tmp_path_factory.mktemp("updates"), []
    with contextlib.ExitStack() as running:

        def start():
            settings = {"echo": False, "awake_bytes": 1, "pool": home.name}
            started.append(running.enter_context(runtime(client.home / "store", home, **settings)))
            return started[-1]

        start()
        yield SimpleNamespace(home=home, started=started, start=start)


@pytest.fixture
def own(runtimes):
    return runtimes.started[-1]


def generate(client, **options):
    return client.generate("updated", PROMPT, **GREEDY | options)


@torch.no_grad()
def assert_from(result, model):
    """Every token and log probability is that model's."""
    tokens = result.token_ids
    expected = model(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 : -1].log_softmax(-1)
    assert tokens == expected.argmax(-1).tolist()
    np.testing.assert_allclose([entry.logprob for entry in result.logprobs], expected.amax(-1), atol=2e-4)


def assert_serves(client, models, version):
    result = generate(client)
    assert result.summary.weights_version == client.get_model("updated").weights_version == version
    assert_from(result, models[version])
    return result


def send(client, *messages):
    with grpc.insecure_channel(client.runtime_address) as channel, pytest.raises(grpc.RpcError) as caught:
        requests = (runtime_pb2.UpdateWeightsRequest(**message) for message in messages)
        runtime_pb2_grpc.RuntimeServiceStub(channel).UpdateWeights(requests)
    return dict(caught.value.trailing_metadata())["enginehouse-reason"]


def test_an_update_by_each_way(client, artifact, models, tmp_path):
    with loaded(client, artifact):
        assert_serves(client, models, "")
        for version, via in (("b", None), ("c", "grpc")):
            update = client.update_weights("updated", models[version].state_dict(), version=version, via=via)
            assert (update.version, update.tensors, update.ignored) == (version, 21, [])
            assert list(update.via.values()) == [via or "shared_memory"]
            assert assert_serves(client, models, version).summary.cached_tokens == 0
            assert assert_serves(client, models, version).summary.cached_tokens > 0

        with refused("INVALID_ARGUMENT", "UNKNOWN_TENSOR", "lora_A"):
            client.update_weights("updated", models["b"].state_dict() | {"lora_A": np.ones(2, np.float32)})
        with refused("FAILED_PRECONDITION", "UNSAVED_WEIGHTS"):
            client.update_model("updated", max_batch_size=4)
        content = b"".join(safetensors(models["b"].state_dict()))
        header = {"name": "updated", "size": len(content)}
        assert send(client, {"header": header}, {"data": content[:-1]}) == "UPLOAD_INCOMPLETE"
        assert send(client, {"header": header}, {"data": content + b" "}) == "INVALID_UPLOAD"
        assert send(client, {"header": header | {"size": 1 << 40}}) == "UPLOAD_TOO_LARGE"
        torch.save(models["b"].state_dict(), tmp_path / "pickled")
        pickled = (tmp_path / "pickled").read_bytes()
        assert send(client, {"header": header | {"size": len(pickled)}}, {"data": pickled}) == "FILE_DAMAGED"

        # A sound update, which the server does not read: in a plain file, under another secret, and not sealed.
        (tmp_path / "plain").write_bytes(content)
        sealed, secret = shared_memory.share([content])
        unsealed = os.fdopen(os.memfd_create(shared_memory.NAME_PREFIX + secret), "wb", buffering=0)
        with sealed, unsealed, (tmp_path / "plain").open("rb") as plain:
            unsealed.write(content)
            for file, given in ((plain, secret), (sealed, "0" * 32), (unsealed, secret)):
                memory = {"pid": os.getpid(), "descriptor": file.fileno(), "secret": given}
                assert send(client, {"header": header | {"shared_memory": memory}}) == "SHARING_UNAVAILABLE"
        assert_serves(client, models, "c")


@pytest.mark.slow
def test_a_model_with_a_canary_is_refused(client, artifact, models):
    with loaded(client, artifact):
        client.load("updated", artifact, traffic=0.5, **SMALL | {"max_batch_size": 4})
        with refused("FAILED_PRECONDITION", "CANARY_IN_PROGRESS"):
            client.update_weights("updated", models["b"].state_dict())
        client.cancel_canary("updated")
        assert_serves(client, models, "")


@pytest.mark.slow
def test_two_ranks_and_a_drafter(client, source, models):
    folder = source("llama", seed=2400)
    built = client.build(folder, "updated-drafted", dtype="float32", verify=False, drafter=str(folder)).wait()
    with loaded(client, built, ranks=2, speculation="always"):
        assert assert_serves(client, models, "").summary.accepted_tokens
        state = models["b"].state_dict()
        client.update_weights("updated", {name: one for name, one in state.items() if "k_proj" in name})
        client.update_weights(
            "updated", {name: one for name, one in state.items() if "k_proj" not in name}, version="b"
        )
        with refused("INVALID_ARGUMENT", "NOT_FINITE"):
            client.update_weights("updated", models["c"].state_dict() | {"lm_head.weight": state["lm_head.weight"] / 0})
        assert assert_serves(client, models, "b").summary.drafted_tokens


@pytest.mark.slow
def test_200_updates_under_load_mix_nothing_and_leak_nothing(runtimes, own, artifact, models):
    def cycles(count):
        for cycle in range(count):
            version, via = "bc"[cycle % 2], ("grpc", "shared_memory")[cycle // 2 % 2]
            own.update_weights("updated", models[version].state_dict(), version=version, via=via)

    with loaded(own, artifact):
        processes = [psutil.Process(pid) for pid in (own.worker_pid("updated"), own.service.process.pid)]
        with steady_load(lambda: generate(own, max_tokens=6), threads=2) as results:
            for version in "bc":
                own.update_weights("updated", models[version].state_dict(), version=version)
                wait_until(lambda new=version: new in [result.summary.weights_version for result in results])
            cycles(22)
        for result in results:
            assert_from(result, models[result.summary.weights_version])
        before = [(process.num_fds(), process.memory_info().rss) for process in processes]
        cycles(176)
        # The weights take 400 kB, so a copy in every fifth cycle would show.
        for process, (files, memory) in zip(processes, before, strict=True):
            assert process.memory_info().rss < memory + (12 << 20)
            # The front has files open while it reads the store, twice a second.
            wait_until(lambda process=process, files=files: process.num_fds() <= files + 2)
        assert not list(runtimes.home.glob("runtime/*/update-*"))
        stats = own.get_model("updated").stats
        assert stats.free_pages == stats.total_pages


@pytest.mark.slow
def test_a_worker_that_is_killed_never_answers_with_the_old_weights(own, artifact, models):
    def restarted(pid):
        wait_until(lambda: own.worker_pid("updated") != pid and own.get_model("updated").state != "loading")

    def kill_during(version):
        """While a request runs, and the worker has been given the update."""
        pid, running = own.worker_pid("updated"), threading.Event()

        def endless():
            for _ in own.stream("updated", PROMPT, max_tokens=400, ignore_eos=True):
                if not running.is_set():
                    os.kill(pid, signal.SIGSTOP)
                    running.set()

        with ThreadPoolExecutor(2) as pool:
            pool.submit(endless)
            wait_until(running.is_set)
            update = pool.submit(own.update_weights, "updated", models[version].state_dict(), version=version)
            wait_until(lambda: holds_an_update(own))
            os.kill(pid, signal.SIGKILL)
            with pytest.raises(enginehouse.Error):
                update.result()
        restarted(pid)

    with loaded(own, artifact):
        kill_during("b")
        assert_serves(own, models, "")
        own.update_weights("updated", models["b"].state_dict(), version="b")
        kill_during("c")
        with refused("UNAVAILABLE", "WEIGHTS_LOST", "'b'"):
            generate(own)
        model = own.get_model("updated")
        assert (model.state, model.error.reason) == ("failed", "WEIGHTS_LOST")
        assert not ready_for_triton(own)
        with refused("FAILED_PRECONDITION", "WEIGHTS_LOST", "lacks 20"):
            own.update_weights("updated", {"lm_head.weight": models["c"].lm_head.weight})
        own.update_weights("updated", models["c"].state_dict(), version="c")
        assert_serves(own, models, "c")
        assert ready_for_triton(own)
        own.load("updated", artifact)
        assert_serves(own, models, "")


@pytest.mark.slow
def test_some_experts_do_not_make_up_for_lost_ones(client, own, source):
    built = client.build(source("mixtral", seed=2400), "updated-experts", dtype="float32", verify=False).wait()
    state = load_file(source("mixtral", seed=2401) / "model.safetensors")
    experts = {name: tensor for name, tensor in state.items() if ".experts." in name}
    with loaded(own, built):
        own.update_weights("updated", experts)
        expected = generate(own).logprobs
        os.kill(own.worker_pid("updated"), signal.SIGKILL)
        wait_until(lambda: (error := own.get_model("updated").error) and error.reason == "WEIGHTS_LOST")
        with refused("FAILED_PRECONDITION", "WEIGHTS_LOST", "some of their experts"):
            own.update_weights("updated", {name: one for name, one in experts.items() if ".experts.1." in name})
        own.update_weights("updated", experts)
        assert generate(own).logprobs == expected


def ready_for_triton(own):
    with grpc.insecure_channel(own.runtime_address) as channel:
        ask = channel.unary_unary("/inference.GRPCInferenceService/ModelReady")
        return kserve_pb2.Answer.FromString(ask(kserve_pb2.ModelName(name="updated").SerializeToString())).yes


def holds_an_update(own):
    for path in Path(f"/proc/{own.service.process.pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            if "memfd:enginehouse-" in str(path.readlink()):
                return True
    return False


@pytest.mark.slow
def test_a_swap_without_room_for_two_keeps_the_worker(client, own, artifact, source, models):
    other = client.build(source("llama", seed=2401), "updated-other", dtype="float32").wait()
    narrow = client.build(
        source("llama", seed=2402), "updated-other:short", dtype="float32", verify=False, max_seq_len=99
    )
    by_digest = {artifact.digest: models[""], other.digest: models["b"]}
    with loaded(own, artifact):
        pid = own.worker_pid("updated")
        with steady_load(lambda: generate(own, max_tokens=6), threads=2) as results:
            wait_until(lambda: results)
            assert own.load("updated", other).load_check.startswith("passed")
            wait_until(lambda: results[-1].summary.artifact == other.digest)
        for result in results:
            assert_from(result, by_digest[result.summary.artifact])
        assert generate(own, choices=["yes", "no"], ignore_eos=False).text in ("yes", "no")
        # What an update leaves out now comes from the new artifact's files.
        own.update_weights("updated", {name: one for name, one in models["b"].state_dict().items() if "q_proj" in name})
        assert_from(generate(own), models["b"])
        assert own.worker_pid("updated") == pid

        # Its new owner hears of its end.
        own.load("updated", artifact)
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: (restarted := own.worker_pid("updated")) != pid and restarted)
        assert_serves(own, models, "")
        pid = own.worker_pid("updated")
        own.load("updated", narrow.wait())
        assert own.worker_pid("updated") != pid
        assert_from(generate(own), models["c"])


@pytest.mark.slow
def test_a_swap_in_place_that_fails_its_load_check_leaves_the_old_weights(
    client, own, artifact, source, models, tmp_path
):
    client.build(source("llama", seed=2401), "updated-other", dtype="float32").wait()
    client.build(source("llama", seed=2403), "updated-wrong", dtype="float32", verify=False).wait()
    artifacts = Store(str(client.home / "store"), tmp_path).artifacts
    wrong, other = map(artifacts.get, ("updated-wrong", "updated-other"))
    artifacts.register(wrong.manifest, "updated-wrong", Origin(""), other.verification)
    with loaded(own, artifact):
        with refused("FAILED_PRECONDITION", "LOAD_CHECK_FAILED"):
            own.load("updated", "updated-wrong")
        in_place = [line["message"] for line in own.log_lines() if line["message"].startswith("A new worker must")]
        assert "does not compute what was verified" in in_place[-1]
        assert assert_serves(own, models, "").summary.artifact == artifact.digest


@pytest.mark.slow
def test_a_runtime_that_is_killed_remembers_the_update(runtimes, own, artifact, models):
    own.load("updated", artifact, **SMALL)
    own.update_weights("updated", models["b"].state_dict(), version="b")
    own.service.process.kill()
    own.service.process.wait()
    successor = runtimes.start()
    with refused("UNAVAILABLE", "WEIGHTS_LOST", "'b'"):
        generate(successor)
    with loaded(successor, artifact):
        assert_serves(successor, models, "")
        assert not list(runtimes.home.glob("updates/*/*.json"))


@pytest.mark.slow
def test_each_replica_gets_it_and_a_caller_that_hangs_up_changes_nothing(client, own, artifact, models):
    addresses = [client.runtime_address, own.runtime_address]
    with loaded(client, artifact), loaded(own, artifact), enginehouse.Client(runtime=addresses) as both:
        assert list(both.update_weights("updated", models["b"].state_dict(), version="b").via) == addresses
        assert_serves(client, models, "b")
        os.kill(pid := own.worker_pid("updated"), signal.SIGSTOP)
        try:
            with enginehouse.Client(runtime=own.runtime_address, timeout=1) as hasty, pytest.raises(enginehouse.Error):
                hasty.update_weights("updated", models["c"].state_dict(), version="c")
        finally:
            os.kill(pid, signal.SIGCONT)
        wait_until(lambda: not holds_an_update(own))
        assert_serves(own, models, "b")


@pytest.mark.slow
def test_a_caller_that_has_let_go_changes_nothing_even_if_its_call_still_stands(own, artifact, models):
    """As when its cancellation is late. It may be changing tensors that it had lent."""
    file, secret = shared_memory.share(safetensors(models["b"].state_dict()))
    memory = {"pid": os.getpid(), "descriptor": file.fileno(), "secret": secret}
    header = {"name": "updated", "size": file.tell(), "shared_memory": memory}
    with file, loaded(own, artifact), ThreadPoolExecutor(1) as pool:
        with pytest.raises(PermissionError):
            os.pwrite(file.fileno(), b"torn", 0)
        os.kill(pid := own.worker_pid("updated"), signal.SIGSTOP)
        try:
            reason = pool.submit(send, own, {"header": header})
            wait_until(lambda: holds_an_update(own))
            file.close()
        finally:
            os.kill(pid, signal.SIGCONT)
        assert reason.result() == "CALLER_GONE"
        assert_serves(own, models, "")


@pytest.mark.slow
def test_the_example_loop_sees_the_runtimes_log_probabilities(client, artifact, source, models):
    example = runpy.run_path(str(Path(__file__).parents[2] / "docs/examples/reinforce.py"))
    with loaded(client, artifact):
        assert example["train"](client, str(source("llama", seed=2400)), "updated", steps=3, full=True) < 1e-4
        with pytest.raises(AssertionError):
            assert_from(generate(client), models[""])
        assert client.get_model("updated").weights_version == "step-2"


@pytest.mark.slow
def test_sleep_and_the_host_tier_keep_to_the_update(client, artifact, models):
    with loaded(client, artifact, kv_cache_tokens=128, kv_host_bytes=1 << 22, allow_sleep=True):
        assert_serves(client, models, "")
        client.sleep("updated")
        client.update_weights("updated", models["b"].state_dict(), version="b")
        assert assert_serves(client, models, "b").summary.cached_tokens == 0
        assert client.sleep("updated").asleep_in == "host"
        assert assert_serves(client, models, "b").summary.cached_tokens > 0


@pytest.mark.slow
def test_dora_is_refused_on_updated_weights(client, source, models):
    import peft

    folder = source("llama", seed=2400)
    built = client.build(folder, "updated-adapted", dtype="float32", verify=False, max_lora_rank=4).wait()
    torch.manual_seed(0)
    with loaded(client, built):
        policies = {
            name: peft.get_peft_model(
                reference_model(source("llama", seed=2401)),
                peft.LoraConfig(r=4, init_lora_weights=False, use_dora=dora),
            )
            for name, dora in (("plain", False), ("dora", True))
        }
        for name, policy in policies.items():
            client.put_lora("updated", name, policy)
        client.update_weights("updated", models["b"].state_dict())
        assert_from(generate(client, lora="plain"), policies["plain"])
        with refused("FAILED_PRECONDITION", "NO_BASE_WEIGHTS"):
            generate(client, lora="dora")


@pytest.mark.gpu
@pytest.mark.parametrize("quantization", [None, "int4", "fp8-dynamic"])
def test_cuda_ipc_into_graphs_gives_what_a_build_does(client, source, quantization):
    wide = {"hidden_size": 256, "intermediate_size": 512}
    options = {"dtype": "bfloat16", "verify": False, "quantization": quantization}
    folders = [source("llama", seed=seed, **wide) for seed in (2400, 2401)]
    old, new = (client.build(one, f"updated-gpu:{i}", **options).wait() for i, one in enumerate(folders))
    state = reference_model(folders[1]).cuda().state_dict()
    with loaded(client, new, device="cuda"):
        expected = generate(client, generation_logits=True).generation_logits
    with loaded(client, old, device="cuda"):
        for via in ("cuda_ipc", "shared_memory"):
            client.update_weights("updated", reference_model(folders[0]).state_dict())
            assert not np.array_equal(generate(client, generation_logits=True).generation_logits, expected)
            client.update_weights("updated", state, via=via)
            client.update_weights("updated", {name: one for name, one in state.items() if "q_proj" in name})
            np.testing.assert_array_equal(generate(client, generation_logits=True).generation_logits, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", ["tuned", "transformers"])
def test_a_swap_and_an_update_on_the_gpu_keep_the_worker(client, own, source, models, implementation):
    options = {"dtype": "float32", "verify": False, "implementation": implementation}
    old, new = (client.build(source("llama", seed=seed), f"updated-{seed}", **options).wait() for seed in (2400, 2401))
    with loaded(own, old, device="cuda"):
        pid = own.worker_pid("updated")
        own.load("updated", new)
        assert_from(generate(own), models["b"])
        own.update_weights("updated", {name: one.cuda() for name, one in models["c"].state_dict().items()}, version="c")
        assert_serves(own, models, "c")
        assert own.worker_pid("updated") == pid


@pytest.mark.slow
def test_a_model_that_cannot_borrow_gets_the_values(client, artifact, models, monkeypatch):
    """These tensors only claim to lie on a GPU."""
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(cuda_ipc, "lend", lambda _: (bytes(cuda_ipc.HANDLE_BYTES), 0))
    state = models["b"].state_dict()
    with loaded(client, artifact):
        with refused("FAILED_PRECONDITION", "SHARING_UNAVAILABLE", "runs on the CPU"):
            client.update_weights("updated", state, via="cuda_ipc")
        # In pieces, handles could come from anywhere, and are not read.
        (handles,) = lent_safetensors(state)
        assert (
            send(client, {"header": {"name": "updated", "size": len(handles)}}, {"data": handles})
            == "INVALID_STATE_DICT"
        )
        assert list(client.update_weights("updated", state, version="b").via.values()) == ["shared_memory"]
        monkeypatch.undo()
        assert_serves(client, models, "b")
