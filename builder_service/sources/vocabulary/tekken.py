"""Mistral's `tekken.json`: tiktoken ranks, with their settings and special tokens."""

import msgspec

from builder_service.sources.vocabulary.byte_level import TiktokenOptions, convert_tiktoken
from builder_service.sources.vocabulary.converted import Converted, invalid_tokenizer
from service_core.options.build import Positive

# What the first files, which list no special tokens, mean.
_FIRST_SPECIALS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)
_MOST_SPECIALS = 1 << 16


class _Settings(msgspec.Struct):
    pattern: str
    default_vocab_size: Positive
    default_num_special_tokens: Positive


class _Special(msgspec.Struct, order=True):
    rank: int
    token_str: str


class _Tekken(msgspec.Struct):
    config: _Settings
    vocab: msgspec.Raw
    special_tokens: list[_Special] | None = None


def convert_tekken(text: str, label: str) -> Converted:
    try:
        file = msgspec.json.decode(text, type=_Tekken)
    except (msgspec.DecodeError, RecursionError) as error:
        raise invalid_tokenizer(label, error) from None
    listed, count = sorted(file.special_tokens or ()), file.config.default_num_special_tokens
    specials = [token.token_str for token in listed] or _FIRST_SPECIALS
    if [token.rank for token in listed] != list(range(len(listed))) or not len(specials) <= count <= _MOST_SPECIALS:
        raise invalid_tokenizer(label, "its special tokens must count up from 0, within default_num_special_tokens")
    options = TiktokenOptions(file.config.pattern, file.config.default_vocab_size, count, specials)
    converted = convert_tiktoken(bytes(file.vocab).decode(), label, options)
    # Chat templates write the special tokens as text. Mistral's own library puts BOS before every prompt.
    del converted.config["split_special_tokens"]
    converted.frame_prompts(first=converted.id_of("bos"))
    return converted
