"""What parsing costs the front. The executor repeats the prompt, which this template makes of the last message."""

import json
import shutil

import pytest

from tests.chat.samples import SCHEMAS
from tests.chat.templates import add_marks
from tests.runtime.support import cpu_seconds, runtime
from tests.support.tiny_tokenizers import write_byte_level

pytestmark = pytest.mark.slow

REQUESTS, TOKENS = 400, 384
WORDS = 'The quick brown fox jumps over the "lazy" dog.\n' * 12
REPLIES = {
    "text": ("none", WORDS),
    "reasoning": ("hermes+think", f"<think>{WORDS}"),
    "JSON": ("hermes", f'<tool_call>\n{{"name": "write", "arguments": {{"body": {json.dumps(WORDS)}'),
    "tags": ("qwen-xml", f"<tool_call>\n<function=write>\n<parameter=body>\n{WORDS}"),
}


def test_one_core_parses_30_000_tokens_a_second(client, source, tmp_path):
    folder = shutil.copytree(source("llama", max_position_embeddings=2048), tmp_path / "model")
    write_byte_level(folder, 280, "$A")
    add_marks(folder, "{{ messages[-1].content }}")
    client.build(folder, "parrot", verify=False).wait()
    with runtime(client.home / "store", tmp_path / "echo") as echo:
        for name, (dialect, reply) in REPLIES.items():
            echo.load("parrot", "parrot", dialect=dialect)
            tools = [{"name": "write", "parameters": SCHEMAS["write"]}] if dialect != "none" else None
            began, tokens, parsed = cpu_seconds(echo.service.process.pid), 0, 0
            with echo.session() as session:
                for _ in range(REQUESTS):
                    session.submit(
                        "parrot", messages={"role": "user", "content": reply}, tools=tools, max_tokens=TOKENS
                    )
                while len(session):
                    for delta in session.read_messages():
                        tokens += len(delta.token_ids)
                        parsed += bool(delta.reasoning or delta.tool_calls)
            rate = tokens / (cpu_seconds(echo.service.process.pid) - began)
            print(f"{name}: {rate:,.0f} tokens for each CPU second of the front")
            assert (tokens, bool(parsed), rate > 30_000) == (REQUESTS * TOKENS, name != "text", True)
