"""Adapters that the runtime fetches by hub id, from a stand-in for the hub."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from tests.adapters.peft_models import ENABLED, GREEDY, assert_matches, make_lora, make_table
from tests.runtime.support import refused, runtime

PROMPT = list(range(3, 12))


class HubHandler(BaseHTTPRequestHandler):
    """The two routes that a download takes. The server's `folders` are by repository and branch."""

    def do_GET(self):
        path = urlsplit(self.path).path
        if listing := re.fullmatch(r"/api/models/(\w+/\w+)(?:/revision/(\w+))?", path):
            self.list_files(listing[1], listing[2] or "main")
        elif file := re.fullmatch(r"/(\w+/\w+)/resolve/(\w+)/(.+)", path):
            self.send_file(*file.groups())
        else:
            self.answer(404)

    do_HEAD = do_GET

    def list_files(self, repo, branch):
        branches = self.server.folders.get(repo, {})
        if branch not in branches:
            self.answer(404, headers={"X-Error-Code": "RevisionNotFound" if branches else "RepoNotFound"})
            return
        files = [{"rfilename": file.name, "size": file.stat().st_size} for file in branches[branch].iterdir()]
        self.answer(200, json.dumps({"id": repo, "sha": commit_of(branches[branch]), "siblings": files}).encode())

    def send_file(self, repo, commit, name):
        [folder] = [folder for folder in self.server.folders[repo].values() if commit_of(folder) == commit]
        self.server.asked.add(name)
        data = (folder / name).read_bytes()
        self.answer(200, data, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(data).hexdigest()})

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def commit_of(folder):
    return hashlib.sha1(bytes(folder)).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Services that start after this take it for the hub."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.folders, server.asked = {}, set()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        monkeypatch.setenv("HF_TOKEN", "dummy")
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.slow
def test_adapters_by_hub_id_and_revision(client, serve, hub, tmp_path):
    served = serve("llama", **ENABLED)
    newest, older, table = (tmp_path / name for name in ("newest", "older", "table"))
    models = {"newest": make_lora(served.folder, newest, 1), "older": make_lora(served.folder, older, 2)}
    tuned = make_table(served.folder, table, 4)
    (newest / "optimizer.pt").write_bytes(b"not needed")
    hub.folders |= {"team/lora": {"main": newest, "v1": older}, "team/table": {"main": table}}
    with runtime(client.home / "store", tmp_path / "runtime", echo=False) as own:
        own.load(served.name)
        own.put_lora(served.name, "newest", "team/lora")
        own.put_lora(served.name, "older", "team/lora", revision="v1")
        own.put_prompt_table(served.name, "table", "team/table")
        for name, model in models.items():
            assert_matches(own.generate(served.name, PROMPT, lora=name, **GREEDY), model, PROMPT)
        assert_matches(own.generate(served.name, PROMPT, prompt_table="table", **GREEDY), tuned, PROMPT)
        with refused("NOT_FOUND", "SOURCE_NOT_FOUND", "no revision 'v2'"):
            own.put_lora(served.name, "absent", "team/lora", revision="v2")
        with refused("NOT_FOUND", "SOURCE_NOT_FOUND", "no model 'team/absent'"):
            own.put_lora(served.name, "absent", "team/absent")
    assert hub.asked == {"adapter_config.json", "adapter_model.safetensors"}
