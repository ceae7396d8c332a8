"""A runtime's HTTP port, without any client library in between."""

import contextlib
import http.client
import json
from typing import Any, NamedTuple

import pytest


class Reply(NamedTuple):
    status: int
    headers: Any
    data: bytes

    def json(self):
        return json.loads(self.data)

    def events(self):
        return [json.loads(line[6:]) for line in self.data.splitlines() if line.startswith(b"data: {")]


def send(service, path, body=None, headers=None, method=None):
    """`body` is bytes, or a value to send as JSON."""
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    with contextlib.closing(http.client.HTTPConnection(service.addresses["http"], timeout=300)) as connection:
        headers = {"Content-Type": "application/json", **(headers or {})}
        connection.request(method or ("GET" if data is None else "POST"), path, data, headers)
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read())


def connect(runtime, token="none"):
    openai = pytest.importorskip("openai")
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(
        base_url=f"http://{runtime.addresses['http']}/v1", api_key=token, max_retries=0, http_client=http
    )
