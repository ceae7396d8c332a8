"""OpenAI's and Anthropic's own packages send pictures, and get what the SDK gets."""

import pytest

from tests.pictures.files import anthropic_part, data_url, openai_part, saved
from tests.support.http import connect

pytestmark = [pytest.mark.tools, pytest.mark.slow]
openai = pytest.importorskip("openai", reason="openai is not installed")
anthropic = pytest.importorskip("anthropic", reason="anthropic is not installed")

NAME, OR = "clients-llava", {"type": "text", "text": "or"}
GREEDY = {"temperature": 0, "ignore_eos": True}


def user(one, two):
    return [{"role": "user", "content": [one, OR, two]}]


@pytest.fixture(scope="module")
def shown(client, tmp_path_factory):
    """Two files, and the text and the prompt's length that the SDK gets for them."""
    from tests.pictures.tiny import picture, write_source

    client.build(write_source("llava", tmp_path_factory.mktemp("llava"), seed=22), NAME, verify=False).wait()
    client.load(NAME)
    files = [saved(picture(0)), saved(picture(1), "JPEG")]
    messages = user(*({"type": "image", "image": file} for file in files))
    result = client.generate(NAME, messages=messages, max_tokens=5, **GREEDY)
    yield files, (result.text, result.summary.prompt_tokens)
    client.unload(NAME)


def test_with_openai(client, shown):
    files, expected = shown
    call = {"model": NAME, "extra_body": GREEDY}
    with connect(client.runtime) as api:
        parts = [openai_part(data_url(file), detail="auto") for file in files]
        chat = api.chat.completions.create(**call, messages=user(*parts), max_tokens=5)
        assert (chat.choices[0].message.content, chat.usage.prompt_tokens) == expected
        parts = [{"type": "input_image", "image_url": data_url(file), "detail": "auto"} for file in files]
        response = api.responses.create(**call, input=user(*parts), max_output_tokens=5)
        assert (response.output_text, response.usage.input_tokens) == expected
        with pytest.raises(openai.BadRequestError, match="index 1"):
            api.chat.completions.create(**call, messages=user(*map(openai_part, map(data_url, (files[0], b"?")))))


def test_with_anthropic(client, shown):
    files, expected = shown
    address, http = f"http://{client.runtime.addresses['http']}", anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(base_url=address, api_key="none", max_retries=0, http_client=http) as api:
        call = {"model": NAME, "messages": user(*map(anthropic_part, files))}
        with api.messages.stream(**call, max_tokens=5, extra_body=GREEDY) as events:
            assert (events.get_final_text(), api.messages.count_tokens(**call).input_tokens) == expected
