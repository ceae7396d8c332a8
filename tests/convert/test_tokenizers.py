"""Tokenizers and chat templates as tools save them, and the verification that compares them with the source's."""

import base64
import json

import pytest
import tokenizers
import transformers

from builder_service.sources import end_tokens, wanted_files
from builder_service.sources.hf.tokenizer import load_tokenizer
from builder_service.sources.pooled.tokenizing import restore_settings
from builder_service.sources.vocabulary.byte_level import word_cutter
from builder_service.verify import text
from builder_service.verify.text import verify_text
from model_formats.text.tokenizer import Tokenizer
from service_core.errors import ServiceError
from tests.adapters.peft_files import random_peft
from tests.convert.helpers import convert, copy_of, edit_json, hub_folder
from tests.formats.nemo_writer import SAMPLES

CHAT = [{"role": "user", "content": "Hi"}]
TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n<|start|>{% endfor %}"
ENDLESS = "{{ 9 ** (9 ** (9 + messages | length)) }}"
QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN3_5_WORDS = QWEN2_WORDS.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
LLAMA3_WORDS = QWEN2_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")


@pytest.fixture
def folder(source, tmp_path):
    return copy_of(source("llama"), tmp_path / "model")


@pytest.fixture
def built(tmp_path):
    """Converts and verifies. Gives the plan, and the tokenizer as the runtime opens it."""

    def built(folder, **options):
        plan = convert(folder, tmp_path / "artifact", **options)
        assert verify_text(tmp_path / "artifact", plan.source.text_references)
        return plan, Tokenizer(tmp_path / "artifact" / "tokenizer")

    return built


def save_named_templates(folder):
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    theirs.chat_template = {"default": "plain {{ messages[0].content }}", "tool_use": "{{ tools | tojson }}"}
    theirs.save_pretrained(folder)
    return theirs


def test_named_templates_reach_the_artifact(client, folder, tmp_path):
    theirs = save_named_templates(folder)
    artifact = client.build(folder, "named-templates", dtype="float32", upload=True).wait()
    assert "Tokenizing, the chat template and decoding match" in artifact.verification.reason
    client.pull("named-templates", tmp_path / "pulled", paths=["tokenizer"])
    ours = Tokenizer(tmp_path / "pulled" / "tokenizer").chat
    for variables in ({}, {"tools": [{"name": "f"}]}):
        assert ours.render(CHAT, variables) == theirs.apply_chat_template(CHAT, tokenize=False, **variables)


def test_a_processors_template_serves_where_the_tokenizer_has_none(folder, built):
    edit_json(folder / "tokenizer_config.json", "chat_template")
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "Q: {{ messages[0].content }}"}))
    assert built(folder)[1].chat.render(CHAT, {}) == "Q: Hi"


@pytest.mark.parametrize("name", ["LlamaTokenizerFast", "GemmaTokenizerFast", "Qwen2TokenizerFast"])
def test_a_class_that_does_not_suit_the_file_gives_way(name, folder, built):
    edit_json(folder / "tokenizer_config.json", tokenizer_class=name, model_type="llama")
    own, ours = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")), built(folder)[1]
    sentence = "the user asks a question, 12345 times"
    ids = own.encode(sentence, add_special_tokens=False).ids
    assert (ours.encode(sentence, False), ours.decode(ids)) == (ids, sentence)
    assert ours.chat is not None


def write_byte_level(folder, rule, landmarks, joined, **settings):
    """Gives the tokenizer. Its merges join the bytes of `joined`, if the `rule` leaves that in one word."""
    letters = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    ((word, _),) = letters.pre_tokenize_str(joined)
    pieces = [*sorted(letters.alphabet()), *(word[:end] for end in range(2, len(word) + 1))]
    vocabulary = landmarks | {piece: token for token, piece in enumerate(pieces, 5)}
    merges = [(word[:end], word[end]) for end in range(1, len(word))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = word_cutter(rule), tokenizers.decoders.ByteLevel()
    tokenizer.post_processor = tokenizers.processors.ByteLevel()
    tokenizer.add_special_tokens(list(landmarks))
    (folder / "tokenizer.json").write_text(tokenizer.to_str())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return tokenizer


def served(folder):
    converted = load_tokenizer(folder)
    converted.write(folder / "tokenizer")
    assert verify_text(folder, converted.references)
    return Tokenizer(folder / "tokenizer")


@pytest.mark.parametrize(
    ("rule", "landmarks", "name", "joined", "count"),
    [
        (QWEN3_5_WORDS, {"<|endoftext|>": 0}, "Qwen2Tokenizer", "x\u093f", 1),
        pytest.param(QWEN2_WORDS, {"<|endoftext|>": 248044}, "Qwen2Tokenizer", "x\u093f", 1, marks=pytest.mark.slow),
        (QWEN2_WORDS, {"<|endoftext|>": 0}, "Qwen2Tokenizer", "x\u093f", 4),
        (LLAMA3_WORDS, {"[INST]": 3, "[/INST]": 4}, "LlamaTokenizerFast", "pH", 2),
        (LLAMA3_WORDS, {"[INST]": 1, "[/INST]": 2}, "LlamaTokenizerFast", "pH", 1),
    ],
    ids=["another-class", "qwen3.5-saved-again", "qwen2", "mistral-small-3.1", "not-tekken"],
)
def test_words_are_cut_by_the_vocabularys_own_rule(rule, landmarks, name, joined, count, tmp_path):
    write_byte_level(tmp_path, rule, landmarks, joined, tokenizer_class=name)
    assert len(served(tmp_path).encode(joined, False)) == count


@pytest.mark.parametrize(
    ("name", "wanted", "in_file", "first"),
    [
        ("LlamaTokenizerFast", True, False, [1]),
        ("LlamaTokenizerFast", False, True, []),
        ("PreTrainedTokenizerFast", False, True, [1]),
    ],
)
def test_add_bos_token_means_what_it_did_to_its_class(name, wanted, in_file, first, tmp_path):
    settings = {"tokenizer_class": name, "add_bos_token": wanted, "bos_token": "<s>", "eos_token": "</s>"}
    own = write_byte_level(tmp_path, LLAMA3_WORDS, {"<unk>": 0, "<s>": 1, "</s>": 2}, "Hi", **settings)
    if in_file:
        own.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
        own.save(str(tmp_path / "tokenizer.json"))
    assert served(tmp_path).encode("Hi", True) == [*first, own.token_to_id("Hi")]


@pytest.mark.parametrize(("loader", "last"), [("AutoTokenizer", [2]), ("AutoProcessor", [])])
def test_a_pooled_models_add_eos_token_is_followed_for_a_tokenizer_class_of_its_own(loader, last, tmp_path):
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "auto_map": {loader: [None, "own.Class"]}}
    settings |= {"add_eos_token": True, "eos_token": "<end: of text>"}
    own = write_byte_level(tmp_path, LLAMA3_WORDS, {"<end: of text>": 2}, "Hi", **settings)
    loaded = load_tokenizer(tmp_path).references.pretrained
    assert bool(restore_settings(loaded, tmp_path)) == bool(last)
    assert loaded("Hi", "Hi")["input_ids"] == [own.token_to_id("Hi"), *last] * 2


@pytest.mark.parametrize("listed", [True, False])
def test_tekken_alone(listed, folder, built):
    import tiktoken

    for path in folder.glob("tokenizer*"):
        path.unlink()
    pieces = [*(bytes([byte]) for byte in range(256)), b"th", b"the", b" the", b"beyond the size"]
    settings = {"pattern": r" ?\w+|\s+|[^\w\s]+", "default_vocab_size": 289, "default_num_special_tokens": 30}
    file = {
        "config": settings,
        "vocab": [{"rank": rank, "token_bytes": base64.b64encode(one).decode()} for rank, one in enumerate(pieces)],
    }
    if listed:
        names = ["<unk>", "<s>", "</s>", "[INST]"]
        file["special_tokens"] = [{"rank": rank, "token_str": name} for rank, name in enumerate(names)]
    (folder / "tekken.json").write_text(json.dumps(file))
    (folder / "chat_template.jinja").write_text("{{ bos_token }}[INST]{{ messages[0].content }}")
    assert "tekken.json" in wanted_files([path.name for path in folder.iterdir()])
    ranks = {piece: rank for rank, piece in enumerate(pieces[:-1])}
    theirs = tiktoken.Encoding("tekken", pat_str=settings["pattern"], mergeable_ranks=ranks, special_tokens={})
    ours = built(folder)[1]
    assert ours.encode("the theme é", True) == [1, *(30 + rank for rank in theirs.encode("the theme é"))]
    assert ours.encode(ours.chat.render(CHAT, {}), False) == [1, 3, 30 + ord("H"), 30 + ord("i")]


def write_ranks(folder, name="tiktoken.model", **settings):
    """In place of the folder's tokenizer. Most of the longer pieces span two of Moonshot's words."""
    for path in folder.glob("tokenizer*"):
        path.unlink()
    longer = ["th", "the", " the", "aB", "n'", "n't", "12", "123", "34", "./"]
    pieces = [*(bytes([byte]) for byte in range(256)), *map(str.encode, longer), b"a\xe6", b" \xe6"]
    (folder / name).write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(one), i) for i, one in enumerate(pieces)))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def test_moonshots_ranks_are_cut_by_its_own_rule(folder, built):
    names = {268: "[BOS]", 269: "[EOS]", 271: "<|im_user|>", 274: "<think>", 523: "[PAD]"}
    added = {token: {"content": name, "special": name != "<think>"} for token, name in names.items()}
    settings = {"bos_token": "[BOS]", "eos_token": "[EOS]", "pad_token": "[PAD]", "added_tokens_decoder": added}
    settings |= {"chat_template": "<|im_user|>{{ messages[0].content }}<think>"}
    write_ranks(folder, tokenizer_class="TikTokenTokenizer", **settings)
    plan, ours = built(folder)
    assert ours.encode("aB then't 1234", True) == [*b"aB", 258, 261, *b" ", 263, *b"4"]
    assert ours.encode("a東 東", True) == list("a東 東".encode())
    assert ours.encode(ours.chat.render(CHAT, {}) + "[PAD]", False) == [271, *b"Hi", 274, 523]
    assert ours.decode([270, 274]) == "<|reserved_token_270|><think>"
    assert {271, 274} & set(ours.special_ids) == {271}
    assert not any("tiktoken" in note for note in plan.notes)


@pytest.mark.parametrize("added", [{5: {"content": "a"}}, {2**40: {"content": "[A]"}}, {268: {"content": "th"}}, [1]])
def test_added_tokens_that_do_not_follow_moonshots_ranks_are_refused(added, tmp_path):
    write_ranks(tmp_path, tokenizer_class="TikTokenTokenizer", added_tokens_decoder=added)
    with pytest.raises(ServiceError, match="cannot be used as a tokenizer"):
        load_tokenizer(tmp_path)


def test_other_ranks_come_with_a_note(tmp_path):
    write_ranks(tmp_path, "tokenizer.model", tokenizer_class="PreTrainedTokenizerFast")
    assert "does not say how text is cut" in load_tokenizer(tmp_path).notes[0]


@pytest.mark.parametrize("name", ["tokenizer.model", "tokenizer.model.v3"])
def test_a_sentencepiece_model_alone(name, source, tmp_path, built):
    import sentencepiece

    model, folder = SAMPLES / "llama/nemo2/context/nemo_tokenizer/tokenizer.model", tmp_path / "tokenizer"
    folder.mkdir()
    (folder / name).write_bytes(model.read_bytes())
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    plan, ours = built(source("llama"), tokenizer=str(folder))
    assert [name for name, _ in plan.source.text_references.files] == ["tokenizer.model"]
    assert ours.encode("the old dog", False) == sentencepiece.SentencePieceProcessor(str(model)).encode("the old dog")


def lone_model(folder, tokenizer_class, added=(), **training):
    """Gives the model as SentencePiece runs it, and ours after its verification."""
    import sentencepiece

    name, lines = "spiece" if "T5" in tokenizer_class else "tokenizer", ["the user asks the assistant a question"]
    settings = {"vocab_size": 320, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1, **training}
    with (folder / f"{name}.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(lines * 9), model_writer=file, **settings)
    theirs = sentencepiece.SentencePieceProcessor(file.name)
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": tokenizer_class}))
    (folder / "added_tokens.json").write_text(json.dumps({word: len(theirs) + i for i, word in enumerate(added)}))
    converted = load_tokenizer(folder)
    converted.write(folder / "tokenizer")
    assert verify_text(folder, converted.references)
    return theirs, Tokenizer(folder / "tokenizer")


@pytest.mark.parametrize(
    ("name", "training"),
    [
        ("CodeLlamaTokenizer", {"model_type": "bpe", "byte_fallback": True}),
        ("LlamaTokenizer", {"model_type": "bpe"}),
        ("LlamaTokenizer", {"model_type": "unigram", "byte_fallback": True}),
        ("T5Tokenizer", {"byte_fallback": True, "pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}),
    ],
)
def test_a_lone_sentencepiece_model_is_followed_whatever_its_class(name, training, tmp_path):
    theirs, ours = lone_model(tmp_path, name, **training)
    sentence = "the quiet user asks 東京 a question"
    assert ours.encode(sentence, False) == theirs.encode(sentence)


def test_words_may_be_added_beside_a_sentencepiece_model(tmp_path):
    theirs, ours = lone_model(tmp_path, "LlamaTokenizer", ["東京"], model_type="bpe", byte_fallback=True)
    # transformers 4 finds an added word only after a space, which it takes for part of the word.
    text = "the 東京" if transformers.__version__.startswith("4.") else "the東京"
    assert ours.encode(text, False) == [*theirs.encode("the"), len(theirs)]


def test_bpe_dropout_ends_with_training(folder, built):
    file, sentence = folder / "tokenizer.json", "the user asks the assistant a question"
    expected = tokenizers.Tokenizer.from_file(str(file)).encode(sentence).ids
    edit_json(file, model=json.loads(file.read_text())["model"] | {"dropout": 0.9})
    assert built(folder)[1].encode(sentence, True) == expected


@pytest.mark.parametrize("eos_token", ["<|start|>", "</s>"])
def test_generation_stops_where_the_template_ends_an_answer(eos_token, folder, built):
    edit_json(folder / "tokenizer_config.json", eos_token=eos_token, chat_template=TURNS)
    plan = built(folder)[0]
    assert plan.generation.end_ids == (2, 3)
    assert ["<|start|>" in note for note in plan.notes] == [True]


def test_an_end_token_of_the_tokenizer_alone_is_pointed_out(folder, built):
    edit_json(folder / "tokenizer_config.json", "chat_template", eos_token="<|start|>")
    plan = built(folder)[0]
    assert plan.generation.end_ids == (2,)
    assert "eos_token is <|start|>" in plan.notes[0]


@pytest.mark.parametrize("template", [pytest.param(ENDLESS, marks=pytest.mark.slow), "{{ 'x' * 10 ** 10 }}"])
def test_a_template_without_bounds_holds_up_no_build(template, folder, tmp_path, monkeypatch):
    for module in (end_tokens, text):
        monkeypatch.setattr(module, "_RENDERING_SECONDS", 1)
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    plan = convert(folder, tmp_path / "artifact")
    assert "too much time or memory" in verify_text(tmp_path / "artifact", plan.source.text_references)


@pytest.mark.slow
def test_a_merge_takes_the_adapters_tokenizer(client, source, tmp_path):
    adapter, notes = random_peft(source("llama"), tmp_path / "adapter", 0), []
    options = {"merge_lora": adapter, "verify": False, "upload": True}
    bare = client.build(source("llama"), "own-tokenizer", **options).wait()
    theirs = transformers.AutoTokenizer.from_pretrained(source("llama"))
    theirs.chat_template = TURNS
    theirs.save_pretrained(adapter)
    artifact = client.build(source("llama"), "own-tokenizer", **options).wait(lambda event: notes.append(event.message))
    client.pull("own-tokenizer", tmp_path / "pulled", paths=["tokenizer"])
    ours = Tokenizer(tmp_path / "pulled" / "tokenizer").chat
    assert ours.render(CHAT, {}) == theirs.apply_chat_template(CHAT, tokenize=False)
    assert any("the adapter's own" in note for note in notes)
    assert artifact.weights_digest == bare.weights_digest


def test_an_adapters_tokenizer_for_training_serves_as_the_models_does(source, tmp_path, built):
    adapter = random_peft(source("llama"), tmp_path / "adapter", 0)
    base, trained = (transformers.AutoTokenizer.from_pretrained(source("llama")) for _ in range(2))
    trained.chat_template = None
    trained.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    trained.save_pretrained(adapter)
    plan, ours = built(source("llama"), merge_lora=str(adapter))
    assert ours.encode("Hi", True) == base.encode("Hi")
    assert ours.chat.render(CHAT, {}) == base.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True)
    assert all(part in " ".join(plan.notes) for part in ("the model's is kept", "as for training"))


def test_part_of_a_tokenizer_beside_an_adapter_is_pointed_out(source, tmp_path, built):
    adapter = random_peft(source("llama"), tmp_path / "adapter", 0)
    (adapter / "chat_template.jinja").write_text(TURNS)
    assert "only chat_template.jinja" in built(source("llama"), merge_lora=str(adapter))[0].notes[0]


@pytest.mark.parametrize(
    ("file", "key", "value", "message"),
    [
        ("tokenizer.json", "pre_tokenizer", {"type": "Whitespace"}, "match tokenizer.json: .* becomes the ids"),
        ("tokenizer.json", "decoder", None, "decode to"),
        ("tokenizer.json", "post_processor", None, "match transformers: .* becomes the ids"),
        ("tokenizer_config.json", "split_special_tokens", True, "becomes the ids"),
        ("tokenizer_config.json", "chat_template", "plain {{ messages[0].content }}", "a chat is written"),
        ("tokenizer_config.json", "chat_template", None, "a chat is refused"),
    ],
)
def test_a_wrong_tokenizer_fails_verification(file, key, value, message, folder, tmp_path):
    save_named_templates(folder)
    references = convert(folder, tmp_path / "artifact").source.text_references
    edit_json(tmp_path / "artifact" / "tokenizer" / file, **{key: value})
    with pytest.raises(ServiceError, match=message) as caught:
        verify_text(tmp_path / "artifact", references)
    assert caught.value.reason == "VERIFICATION_FAILED"


def test_a_nemo_tokenizer_is_compared_with_sentencepiece(tmp_path):
    references = convert(SAMPLES / "llama" / "zarr.nemo", tmp_path).source.text_references
    assert "tokenizer.model" in verify_text(tmp_path, references)
    edit_json(tmp_path / "tokenizer" / "tokenizer.json", normalizer=None)
    with pytest.raises(ServiceError, match="becomes the ids"):
        verify_text(tmp_path, references)


@pytest.mark.parametrize("file", ["tokenizer_config.json", "special_tokens_map.json"])
@pytest.mark.parametrize("key", ["tokenizer_file", "fast_tokenizer_files", "init_inputs", "vocab"])
def test_no_setting_leads_to_another_file(file, key, source, folder, tmp_path):
    outside = tmp_path / "tokenizer.1.0.json"
    outside.write_bytes((source("t5") / "tokenizer.json").read_bytes())
    (folder / "special_tokens_map.json").write_text("{}")
    edit_json(folder / file, **{key: [str(outside)] if key.endswith("s") else str(outside)})
    assert load_tokenizer(folder).tokenizer.to_str() == load_tokenizer(source("llama")).tokenizer.to_str()


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize(
    "model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "google/flan-t5-small"]
)
def test_real_tokenizers_pass_as_transformers_reads_them(model, tmp_path):
    converted = load_tokenizer(hub_folder(model))
    converted.write(tmp_path / "tokenizer")
    assert verify_text(tmp_path, converted.references)
    assert not converted.notes
