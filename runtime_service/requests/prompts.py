"""A request's prompt as token ids, checked against the model's vocabulary and limits."""

import functools

import msgspec

from model_executors.options import MAX_IDS
from model_executors.protocol import Pooling
from model_formats.text.dialects.form import ReplyForm
from runtime_service.chat.conversation import Chat
from runtime_service.chat.forms import check_chat, reply_form
from runtime_service.chat.rendering import render
from runtime_service.chat.templating import template_input, warnings
from runtime_service.models.instance import ModelInstance
from runtime_service.requests.conflicts import outside_vocabulary
from runtime_service.requests.inputs import Request
from runtime_service.requests.options import Options, guides
from runtime_service.requests.pictures import Shown
from runtime_service.requests.texts import TextReader
from service_core import lanes
from service_core.errors import InvalidArgument

# Text beyond this is refused unread, since tokenizing takes a hundred times its size in memory.
_CHARACTERS_PER_TOKEN = 32
_ALWAYS_READ_CHARACTERS = 1 << 20
_SEARCHED_BYTES_PER_COST = 1024


class Input(msgspec.Struct, frozen=True):
    # None for an encoder's output, a picture in its place, and audio.
    ids: list[int] | None
    form: ReplyForm | None = None
    warnings: tuple[str, ...] = ()
    # For texts that are pooled, whose `ids` lie end to end.
    pooling: Pooling | None = None


class Prompt(msgspec.Struct, frozen=True):
    decoder: list[int]
    source: list[int] | None
    # How many tokens can still be generated.
    room: int


async def tokenize(
    instance: ModelInstance, prompt: str | Chat, add_special_tokens: bool = True, shown: Shown | None = None
) -> list[int]:
    if isinstance(prompt, Chat):
        prompt = (await _render(instance, prompt, shown))[0]
        add_special_tokens = _chat_lacks_special_tokens(instance, prompt)
    if len(prompt) > (limit := _most_characters(instance)):
        raise InvalidArgument(
            "PROMPT_TOO_LONG", f"The prompt has {len(prompt)} characters; this model reads at most {limit}."
        )
    tokenizer, prompt = instance.prompt_tokenizer, shown.expand(prompt) if shown else prompt
    cost = len(prompt) * tokenizer.character_cost
    return await lanes.run(owner(instance), cost, tokenizer.encode, prompt, add_special_tokens)


def _chat_lacks_special_tokens(instance: ModelInstance, text: str) -> bool:
    """A template writes them itself. That of a processor, such as LLaVA's, may leave them to the tokenizer."""
    template = instance.prompt_tokenizer.chat
    start = template.special_tokens.get("bos_token") if template else None
    return instance.pictures is not None and not (start and text.startswith(start))


def _most_characters(instance: ModelInstance) -> int:
    return max(_CHARACTERS_PER_TOKEN * instance.limits.max_input_len, _ALWAYS_READ_CHARACTERS)


def owner(instance: ModelInstance) -> str:
    """The key under which `lanes` shares out its threads, so that models take turns."""
    return str(id(instance))


def check_id_count(count: int) -> None:
    """Before the ids are converted, and before their model is known."""
    if count > MAX_IDS:
        raise InvalidArgument("PROMPT_TOO_LONG", f"The prompt has {count} tokens; no model takes over {MAX_IDS}.")


async def read_input(instance: ModelInstance, request: Request, shown: Shown | None = None) -> Input:
    _check_task(instance, request)
    if request.texts:
        reader = TextReader(instance, request.texts, owner(instance), _most_characters(instance))
        joined, pooling, cuts = await reader.read(functools.partial(tokenize, instance))
        return Input(joined, warnings=cuts, pooling=pooling)
    _check_input_kind(instance, request)
    if request.encoder_output is not None or request.audio is not None or (shown and shown.replaces_prompt):
        return Input(None)
    form = None
    notes: tuple[str, ...] = ()
    if request.token_ids is not None:
        ids = request.token_ids.ids
    elif chat := request.chat:
        text, continues = await _render(instance, chat, shown)
        guide = next(iter(guides(request.options)), "")
        form = reply_form(chat, instance.chat_format, text, continues, guide, instance.options.split_reasoning)
        ids = await tokenize(instance, text, _chat_lacks_special_tokens(instance, text), shown)
        notes = warnings(chat, instance.prompt_tokenizer.chat, text)
    else:
        ids = await tokenize(instance, request.text or "", True, shown) if request.text or shown else []
    if not ids:
        raise InvalidArgument("PROMPT_EMPTY", "The prompt is empty. Give text, token_ids or chat.")
    ids = _truncated(instance, ids, request.options)
    # Far too many ids are refused for their number, without the time that it takes to look at each.
    if problem := outside_vocabulary(
        ids[: instance.limits.max_input_len], (instance.spec.encoder or instance.spec.decoder).vocab_size
    ):
        raise InvalidArgument("TOKEN_OUT_OF_RANGE", f"The prompt {problem}.")
    return Input(ids, form, notes)


def _truncated(instance: ModelInstance, ids: list[int], options: Options) -> list[int]:
    if (count := options.truncate_prompt_tokens) is None:
        return ids
    if count == 0:
        raise InvalidArgument("INVALID_FIELD", "truncate_prompt_tokens cannot be 0. Give a length, or -1.")
    if count == -1:
        count = instance.limits.max_input_len
        if not instance.spec.decoder.cross_attention:
            count = min(count, instance.limits.max_seq_len - (options.max_tokens or 1))
        if count < 1:
            raise InvalidArgument("PROMPT_TOO_LONG", "With truncate_prompt_tokens=-1, max_tokens leaves no prompt.")
    return ids[-count:]


def lay_out(instance: ModelInstance, ids: list[int] | None, prefix: tuple[int, ...], virtual_tokens: int) -> Prompt:
    """Divide the tokens between encoder and decoder, and see that they fit."""
    limits = instance.limits
    if ids is not None and instance.spec.decoder.pooler:
        # Each text was checked as it was read.
        return Prompt(ids, None, 1)
    if ids is not None and not instance.spec.decoder.cross_attention:
        if prefix:
            raise InvalidArgument(
                "INVALID_OPTIONS", "decoder_prefix needs an encoder-decoder model. Append it to the prompt instead."
            )
        _check_length("The prompt", len(ids), virtual_tokens, min(limits.max_input_len, limits.max_seq_len - 1))
        return Prompt(ids, None, min(limits.max_output_len, limits.max_seq_len - len(ids) - virtual_tokens))
    if ids is not None:
        _check_length("The prompt", len(ids), virtual_tokens, limits.max_input_len)
        virtual_tokens = 0
    decoder = [instance.decoder_start_id, *prefix]
    _check_length("decoder_prefix, after the start token,", len(decoder), virtual_tokens, limits.max_seq_len - 1)
    return Prompt(decoder, ids, min(limits.max_output_len, limits.max_seq_len - len(decoder) - virtual_tokens))


async def _render(instance: ModelInstance, chat: Chat, shown: Shown | None) -> tuple[str, bool]:
    """Also says whether the text ends inside the last message."""
    if shown is None and chat.images:
        raise InvalidArgument("INVALID_PROMPT", "A chat that is classified or embedded cannot hold pictures.")
    template = instance.prompt_tokenizer.chat
    if template is None:
        raise InvalidArgument("NO_CHAT_TEMPLATE", "This model has no chat template. Send text or token_ids instead.")
    if not chat.messages:
        raise InvalidArgument("PROMPT_EMPTY", "The chat has no messages.")
    check_chat(chat, template, instance.chat_format.dialect)
    messages, variables = await lanes.run(owner(instance), chat.cost, template_input, chat, instance.chat_format)
    if control_tokens := instance.prompt_tokenizer.control_tokens:
        chat_json = msgspec.json.encode([messages, variables])
        cost = len(control_tokens) * len(chat_json) // _SEARCHED_BYTES_PER_COST
        await lanes.run(owner(instance), cost, _refuse_control_tokens, control_tokens, chat_json)
    return await render(template, messages, variables), bool(variables.get("continue_final_message"))


def _refuse_control_tokens(tokens: list[str], chat_json: bytes) -> None:
    for token in tokens:
        if msgspec.json.encode(token)[1:-1] in chat_json:
            raise InvalidArgument(
                "CONTROL_TOKEN_IN_CHAT",
                f"The chat holds {token!r}, and this model's tokenizer sets sanitize_control_tokens, so that text "
                "may not become its token. Remove it, or send token_ids.",
            )


def _check_task(instance: ModelInstance, request: Request) -> None:
    task, tasks = request.texts.task if request.texts else "generate", instance.artifact.tasks
    if task not in tasks:
        raise InvalidArgument(
            "TASK_UNSUPPORTED",
            f"This model cannot {task}: it was built to {' and '.join(tasks)}. "
            f"If its source can, build it with task={task}.",
        )


def _check_input_kind(instance: ModelInstance, request: Request) -> None:
    given = [name for name in ("text", "token_ids", "chat", "encoder_output") if getattr(request, name) is not None]
    states = request.encoder_output is not None
    if len(given) > 1:
        problem = f"Give only one of {' and '.join(given)}."
    elif request.audio is None and instance.spec.mel_bins:
        problem = "This model transcribes speech, so it needs audio."
    elif request.audio is None and (request.language or request.timestamps or request.translate is not None):
        problem = "language, translate and timestamps belong to audio, which this request lacks."
    elif request.audio is not None and not instance.spec.mel_bins:
        problem = "audio needs a model that hears speech, such as Whisper."
    elif request.audio is not None and (
        given not in ([], ["text"])
        or request.prompt_table
        or request.prompt_embeddings is not None
        or request.options.truncate_prompt_tokens is not None
    ):
        problem = "audio may come with text, and with no other prompt, prompt table or truncate_prompt_tokens."
    elif request.prompt_table and request.prompt_embeddings is not None:
        problem = "Give only one of prompt_table and prompt_embeddings."
    elif states and (request.prompt_table or request.prompt_embeddings is not None):
        problem = "prompt_table and prompt_embeddings go into the encoder, which encoder_output replaces."
    elif states and request.options.truncate_prompt_tokens is not None:
        problem = "truncate_prompt_tokens needs a prompt of tokens, which encoder_output is not."
    elif request.encoder_mask and not states:
        problem = "encoder_mask belongs to encoder_output, which this request lacks."
    elif states and not instance.spec.decoder.cross_attention:
        problem = "encoder_output needs a model with cross-attention; this one is a plain decoder."
    elif not (states or request.images) and instance.spec.decoder.cross_attention and instance.spec.encoder is None:
        problem = "This model has no encoder of its own, so it takes encoder_output and no other prompt."
        if instance.pictures:
            problem = "This model reads a picture, so it takes images or encoder_output, and no other prompt."
    else:
        return
    raise InvalidArgument("INVALID_PROMPT", problem)


def _check_length(subject: str, tokens: int, virtual_tokens: int, limit: int) -> None:
    if tokens + virtual_tokens > limit:
        virtual = f" and {virtual_tokens} virtual ones" if virtual_tokens else ""
        raise InvalidArgument(
            "PROMPT_TOO_LONG",
            f"{subject} has {tokens} tokens{virtual}; this model takes at most {limit}. Shorten it, or raise "
            "max_input_len and max_seq_len in the build (or kv_cache_tokens in the load, if that is the limit).",
        )
