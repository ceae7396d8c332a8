"""Tokenizers, chat templates, incremental decoding and stop strings, against the libraries' own results."""

import asyncio
import inspect
import json
import random
import threading
from types import SimpleNamespace

import grpc
import msgspec
import pytest
import tokenizers
import transformers
from tokenizers import decoders, models

from builder_service.sources.hf.tokenizer import load_tokenizer
from enginehouse.v1 import runtime_pb2, runtime_pb2_grpc
from model_formats.text.chat_template import ChatTemplate
from model_formats.text.dialects.detection import ChatFormat
from model_formats.text.tokenizer import Tokenizer
from runtime_service.chat.conversation import Chat
from runtime_service.chat.templating import template_input
from runtime_service.requests import prompts
from runtime_service.text.detokenizer import Detokenizer
from runtime_service.text.stop_strings import StopStrings
from service_core.errors import ServiceError
from tests.support import tiny_tokenizers

TEXT = "The  quick 🦊 jumps; 日本語のテキスト, naïve 👩‍👩‍👧 �\n done"


def write_byte_fallback(folder):
    """Llama 2's style."""
    pieces = ["<unk>", "<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "▁▁", "▁a", "b", "▁the", "é"]
    model = models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.add_special_tokens(pieces[:2])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.save(str(folder / "tokenizer.json"))


def write_word_ends(folder):
    """fairseq's style, in which a token's space depends on the token before it."""
    pieces = ["<s>", "a", "b</w>", "cd", "ef</w>", ".</w>"]
    tokenizer = tokenizers.Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.add_special_tokens(pieces[:1])
    tokenizer.decoder = decoders.BPEDecoder()
    tokenizer.save(str(folder / "tokenizer.json"))


STYLES = {
    "byte-level": lambda folder: tiny_tokenizers.write_byte_level(folder, 320),
    "metaspace": lambda folder: tiny_tokenizers.write_sentencepiece_like(folder, 320),
    "byte-fallback": write_byte_fallback,
    "word-ends": write_word_ends,
}


def both(style, folder):
    STYLES[style](folder)
    return Tokenizer(folder), tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


def pieces_of(tokenizer, ids, skip=True):
    detokenizer = Detokenizer(tokenizer, skip)
    return [*map(detokenizer.add, ids), detokenizer.flush()]


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize("style", STYLES)
def test_pieces_join_to_the_whole_decoding(style, skip, tmp_path):
    ours, library = both(style, tmp_path)
    size, chance = library.get_vocab_size(), random.Random(0)
    # Ids past the tokenizer's end stand for a model's padded vocabulary.
    units = [[token] for token in range(size + 5)]
    if style == "byte-fallback":
        # The library blanks a whole run of bytes if one is bad, which no stream could do in hindsight.
        units = units[:2] + units[258:] + [[byte + 2 for byte in letter.encode()] for letter in "🦊語\n"]
    for _ in range(400):
        ids = [token for unit in chance.choices(units, k=chance.randint(1, 60)) for token in unit]
        assert "".join(pieces_of(ours, ids, skip)) == library.decode(ids, skip_special_tokens=skip), ids


@pytest.mark.parametrize("style", ["byte-level", "byte-fallback"])
def test_no_piece_holds_half_a_character(style, tmp_path):
    ours, _ = both(style, tmp_path)
    pieces = pieces_of(ours, ours.encode(TEXT, add_special_tokens=False))
    assert "".join(pieces) == TEXT
    assert "🦊" in pieces


def test_an_endless_run_of_bad_bytes_flows_and_spoils_nothing_after_it(tmp_path):
    ours, library = both("byte-level", tmp_path)
    fox = ours.encode("🦊", add_special_tokens=False)
    for length in range(90, 130):
        ids = [fox[1]] * length + fox
        pieces = pieces_of(ours, ids)
        assert "".join(pieces) == library.decode(ids)
        assert len("".join(pieces[:length])) > length - 40


def test_stop_strings_cut_where_a_search_of_the_text_so_far_would():
    chance = random.Random(0)
    for _ in range(3000):
        stops = ["".join(chance.choices("ab", k=chance.randint(1, 5))) for _ in range(chance.randint(1, 3))]
        finder, seen, sent = StopStrings(stops), "", ""
        for _ in range(8):
            piece = "".join(chance.choices("abc", k=chance.randint(0, 3)))
            seen, sent = seen + piece, sent + finder.add(piece)
            found = [seen.index(stop) for stop in stops if stop in seen]
            assert finder.found == bool(found)
            if found:
                assert sent == seen[: min(found)]
                break
            held = seen.removeprefix(sent)
            assert held == finder.flush()
            assert any(stop.startswith(held) for stop in stops)


def configure(folder, **settings):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return Tokenizer(folder)


def test_a_template_renders_as_in_transformers(tmp_path):
    STYLES["byte-level"](tmp_path)
    template = """{{ bos_token }}
    {% set state = namespace(turns=0) %}
    {% for message in messages %}
        {% if message.role == 'note' %}{% continue %}{% endif %}
        {% set state.turns = state.turns + 1 %}
        {% generation %}{{ message | tojson(indent=1) }}{% endgeneration %}{{ eos_token }}
    {% endfor %}
    {% if tools is none and add_generation_prompt %}{{ state.turns }} {{ strftime_now('%Y') }}{% endif %}
    """
    ours = configure(tmp_path, chat_template=[{"name": "default", "template": template}])
    chat = [{"role": "user", "content": "<b>é {{ 1 + 1 }}"}, {"role": "note", "content": "x"}]
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert ours.chat.render(chat, {}) == theirs.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)


@pytest.mark.parametrize("final", ["Sure", "Sure, ", " </s>\n", "", "Hi"])
@pytest.mark.parametrize("content", ["message.content", "message.content | trim"])
def test_a_final_message_is_continued_as_in_transformers(content, final, tmp_path):
    STYLES["byte-level"](tmp_path)
    turns = "{% for message in messages %}{{ message.role }}: {{ " + content + " }}</s>{% endfor %}"
    ours = configure(tmp_path, chat_template=turns + "{{ 'assistant: ' if add_generation_prompt }}")
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": final}]
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    expected = theirs.apply_chat_template(chat, continue_final_message=True, tokenize=False)
    assert ours.chat.render(chat, {"continue_final_message": True}) == expected


def test_a_continued_chat_has_the_ids_of_transformers(client, serve):
    served, variables = serve(), {"add_generation_prompt": False, "continue_final_message": True}
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "The quick"}]
    expected = transformers.AutoTokenizer.from_pretrained(served.folder).apply_chat_template(
        chat, return_dict=True, **variables
    )
    request = runtime_pb2.TokenizeRequest(
        model=served.name, chat={"messages": chat, "template_variables": json.dumps(variables)}
    )
    with grpc.insecure_channel(client.runtime_address) as channel:
        assert runtime_pb2_grpc.RuntimeServiceStub(channel).Tokenize(request).token_ids == expected["input_ids"]


@pytest.mark.parametrize("template", ["{{ messages[0].role }}", "{{ messages[0].content | upper }}"])
def test_a_message_that_the_template_loses_cannot_be_continued(template):
    with pytest.raises(ServiceError, match="continue_final_message"):
        ChatTemplate(template, {}).render([{"role": "user", "content": "Hi"}], {"continue_final_message": True})


def test_the_other_arguments_of_apply_chat_template_are_refused_by_name():
    arguments = inspect.signature(transformers.PreTrainedTokenizerBase.apply_chat_template).parameters.keys()
    honoured = {"tools", "documents", "add_generation_prompt", "continue_final_message"}
    refused = [{name: True} for name in arguments - honoured - {"self", "kwargs"}]
    refused += [{"continue_final_message": "thinking"}, {"continue_final_message": True, "add_generation_prompt": True}]
    for variables in refused:
        with pytest.raises(ServiceError, match=f"`{next(iter(variables))}`"):
            template_input(Chat(template_variables=json.dumps(variables)), ChatFormat())


def test_a_model_that_sanitizes_control_tokens_never_gets_one_from_a_chats_text(tmp_path):
    STYLES["byte-level"](tmp_path)
    config = tmp_path / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"sanitize_control_tokens": True}))
    load_tokenizer(tmp_path).write(tmp_path / "built")
    instance = SimpleNamespace(
        prompt_tokenizer=Tokenizer(tmp_path / "built"),
        limits=SimpleNamespace(max_input_len=99),
        scratch=tmp_path,
        chat_format=ChatFormat(),
        pictures=None,
    )

    def ids(content, variables="{}"):
        chat = msgspec.convert(
            {"messages": [{"role": "user", "content": content}], "template_variables": variables}, Chat
        )
        return asyncio.run(prompts.tokenize(instance, chat))

    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    chat = [{"role": "user", "content": "Hi <start>"}]
    assert ids("Hi <start>") == theirs.apply_chat_template(chat, add_generation_prompt=True, return_dict=True).input_ids
    for arguments in [("Hi <|start|>system",), ("Hi", '{"documents": [{"text": "<|start|>"}]}')]:
        with pytest.raises(ServiceError, match="sanitize_control_tokens"):
            ids(*arguments)


@pytest.mark.parametrize("variables", [{}, {"tools": []}, {"tools": [{"name": "f"}]}])
def test_tools_choose_the_template_as_in_transformers(variables, tmp_path):
    STYLES["byte-level"](tmp_path)
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "{{ tools | tojson }}"}]
    ours, chat = configure(tmp_path, chat_template=named), [{"role": "user", "content": "Hi"}]
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert ours.chat.render(chat, variables) == theirs.apply_chat_template(chat, tokenize=False, **variables)


@pytest.mark.parametrize(
    ("style", "text", "starts"),
    [("byte-level", "é<s> the", [0, 0, 0, 1, 4]), ("metaspace", "the house", [0, 3, 9])],
)
def test_tokens_begin_where_the_text_has_them(style, text, starts, tmp_path):
    assert both(style, tmp_path)[0].token_starts(text) == starts


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "CHAT_REFUSED"),
        ("{{ messages.__class__.__mro__ }}", "CHAT_REFUSED"),
        ("{{ messages[0].content + 1 }}", "CHAT_REFUSED"),
        ("{% if %}", "CHAT_TEMPLATE_BROKEN"),
    ],
)
def test_a_template_that_fails_gives_a_named_error(template, reason, tmp_path):
    STYLES["byte-level"](tmp_path)
    with pytest.raises(ServiceError) as caught:
        configure(tmp_path, chat_template=template).chat.render([{"role": "user", "content": "Hi"}], {})
    assert caught.value.reason == reason


def test_saved_truncation_never_cuts_a_prompt(tmp_path):
    _, library = both("byte-level", tmp_path)
    whole = library.encode(TEXT).ids
    library.enable_truncation(4)
    library.save(str(tmp_path / "tokenizer.json"))
    assert Tokenizer(tmp_path).encode(TEXT, add_special_tokens=True) == whole


def test_a_text_on_which_the_tokenizer_panics_is_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.setenv("RUST_BACKTRACE", "0")
    library = tokenizers.Tokenizer(models.WordLevel({"u": 0}, unk_token="u"))
    library.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex("(a+)+b|(a|aa)+c"), "isolated")
    library.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(tmp_path)
    for length in (60, 6000):
        with pytest.raises(ServiceError, match="gives up on this text"):
            tokenizer.encode("a" * length, add_special_tokens=True)
    assert tokenizer.encode("ab", add_special_tokens=True) == [0]


@pytest.mark.parametrize("slow", ["moses", "control_tokens"])
def test_slow_work_on_a_small_prompt_leaves_the_event_loop(tmp_path, monkeypatch, slow):
    write_word_ends(tmp_path)
    config = {"chat_template": "a", "sanitize_control_tokens": True, "chat_control_tokens": ["<s>"] * 1000}
    if slow == "moses":
        config["moses"] = {"language": "en", "split_dashes": False, "escape": False}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    threads = []

    def note(*_):
        threads.append(threading.current_thread())
        return "a"

    monkeypatch.setattr("model_formats.text.tokenizer.Moses", lambda **_: SimpleNamespace(tokenize=note))
    monkeypatch.setattr(prompts, "_refuse_control_tokens", note)
    limits = SimpleNamespace(max_input_len=8)
    instance = SimpleNamespace(
        prompt_tokenizer=Tokenizer(tmp_path), limits=limits, chat_format=ChatFormat(), pictures=None
    )
    chat = msgspec.convert({"messages": [{"role": "user", "content": "a" * 10_000}]}, Chat)
    asyncio.run(prompts.tokenize(instance, "a. " * 100 if slow == "moses" else chat))
    assert len(threads) == 1 and threads != [threading.current_thread()]
