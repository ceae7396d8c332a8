"""A hub and an S3 server on loopback, whose faults a test chooses."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


class Handler(BaseHTTPRequestHandler):
    """The server's `fault` sees each request first, and returns True if it has dealt with it."""

    def do_GET(self):
        self.route = unquote(urlsplit(self.path).path)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.answered = False
        self.server.requests.append(self)
        if not self.server.fault(self):
            self.serve()

    do_HEAD = do_PUT = do_GET

    def answer(self, status, body=b"", headers=None):
        """Only a request's first answer is sent."""
        if not self.answered:
            self.answered = True
            with suppress(ConnectionError):
                self.send_response(status)
                for name, value in {"Content-Length": len(body), **(headers or {})}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body if self.command != "HEAD" else b"")
        return True

    def answer_in_range(self, data, headers):
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            part = {"Content-Range": f"bytes {span[1]}-{span[2]}/{len(data)}"}
            return self.answer(206, data[int(span[1]) : int(span[2]) + 1], headers | part)
        return self.answer(200, data, headers)

    def stall(self):
        return self.server.closing.wait()

    def log_message(self, *_):
        pass


class Hub(Handler):
    """The two routes that a download takes. The server's `folders` are by repository and branch."""

    def serve(self):
        if listing := re.fullmatch(r"/api/models/(\w+/\w+)(?:/revision/(\w+))?", self.route):
            self.list_files(listing[1], listing[2] or "main")
        elif file := re.fullmatch(r"/(\w+/\w+)/resolve/(\w+)/(.+)", self.route):
            self.send_file(*file.groups())
        else:
            self.answer(404)

    def list_files(self, repo, branch):
        branches = self.server.folders.get(repo, {})
        if branch not in branches:
            self.answer(404, headers={"X-Error-Code": "RevisionNotFound" if branches else "RepoNotFound"})
            return
        files = [{"rfilename": file.name, "size": file.stat().st_size} for file in branches[branch].iterdir()]
        self.answer(200, json.dumps({"id": repo, "sha": commit_of(branches[branch]), "siblings": files}).encode())

    def send_file(self, repo, revision, name):
        branches = self.server.folders[repo]
        [folder] = {folder for branch, folder in branches.items() if revision in (branch, commit_of(folder))}
        self.server.asked.add(name)
        data = (folder / name).read_bytes()
        self.answer_in_range(data, {"X-Repo-Commit": commit_of(folder), "ETag": hashlib.sha256(data).hexdigest()})


def commit_of(folder):
    return hashlib.sha1(bytes(folder)).hexdigest()


class S3(Handler):
    """Whole objects, conditional writes and listings. The server's `objects` hold data and headers by `/BUCKET/KEY`."""

    def serve(self):
        objects = self.server.objects
        data, headers = objects.get(self.route, (None, {}))
        if "list-type" in (query := parse_qs(urlsplit(self.path).query)):
            self.list_objects(f"{self.route}/", query.get("prefix", [""])[0])
        elif self.command == "PUT":
            exists = "If-None-Match" in self.headers and data is not None
            if exists or self.headers.get("If-Match") not in (None, headers.get("ETag")):
                self.refuse(412, "PreconditionFailed")
                return
            headers = {name: value for name, value in self.headers.items() if name.startswith("x-amz-meta-")}
            headers |= {"ETag": f'"{hashlib.md5(self.body).hexdigest()}"', "Last-Modified": formatdate(usegmt=True)}
            objects[self.route] = self.body, headers
            self.answer(200, headers=headers)
        elif data is None:
            self.refuse(404, "NoSuchKey")
        else:
            self.answer_in_range(data, headers)

    def list_objects(self, bucket, prefix):
        contents = "".join(
            f"<Contents><Key>{key.removeprefix(bucket)}</Key><Size>{len(data)}</Size><ETag>{headers['ETag']}</ETag>"
            "<LastModified>2025-01-01T00:00:00Z</LastModified></Contents>"
            for key, (data, headers) in self.server.objects.items()
            if key.startswith(bucket + prefix)
        )
        self.answer(200, f"<ListBucketResult>{contents}</ListBucketResult>".encode())

    def refuse(self, status, code, details="", headers=None):
        body = f'<?xml version="1.0" encoding="UTF-8"?>\n<Error><Code>{code}</Code>{details}</Error>'
        return self.answer(status, body.encode(), headers)

    @property
    def signer(self):
        """The access key and the region of the request's signature."""
        found = re.search(r"Credential=([^/]+)/\d+/([^/]+)/", self.headers.get("Authorization", ""))
        return found.groups() if found else (None, None)


@contextmanager
def serving(handler, **state):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        vars(server).update(state, requests=[], fault=lambda _: False, closing=threading.Event())
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


@contextmanager
def serving_hub(cache, monkeypatch):
    """Processes that start after this take it for the hub."""
    with serving(Hub, folders={}, asked=set()) as server:
        variables = {"HF_ENDPOINT": server.url, "HF_HUB_CACHE": str(cache), "HF_TOKEN": "dummy", "HF_HUB_OFFLINE": "0"}
        for name, value in (variables | {"no_proxy": "127.0.0.1"}).items():
            monkeypatch.setenv(name, value)
        yield server
