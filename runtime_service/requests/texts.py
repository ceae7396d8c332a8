"""The texts of a request to embed, rerank or classify, as token ids that lie end to end."""

import itertools
import json
from collections.abc import Awaitable, Callable, Iterator

import msgspec

from model_executors.options import MAX_IDS
from model_executors.protocol import Pooling
from model_formats.spec.pooler import Pooler
from model_formats.text.framing import Framed, Framing
from runtime_service.chat.conversation import Chat, ChatMessage
from runtime_service.chat.templating import json_object
from runtime_service.models.instance import ModelInstance
from runtime_service.requests.conflicts import outside_vocabulary
from runtime_service.requests.inputs import Texts
from service_core import lanes
from service_core.errors import InvalidArgument

# Tokenizing takes a hundred times a text's size in memory, so a call's texts go in turns of about this size.
_TURN_CHARACTERS = 1 << 19
_IDS_PER_COST = 16
_TEXT_COST = 8


class TextReader:
    """`owner` takes the turns in the lanes, and `longest` is the most characters that one text may have."""

    def __init__(self, instance: ModelInstance, texts: Texts, owner: str, longest: int) -> None:
        assert instance.framing and instance.spec.decoder.pooler
        self._instance, self._texts, self._owner, self._longest = instance, texts, owner, longest
        self._framing: Framing = instance.framing
        self._pooler: Pooler = instance.spec.decoder.pooler
        self._inputs: list[Framed] = []
        self._tokens = self._padded = 0

    async def read(
        self, tokenize: Callable[[Chat], Awaitable[list[int]]]
    ) -> tuple[list[int], Pooling, tuple[str, ...]]:
        """The ids, what divides and finishes them, and warnings."""
        texts, prompt, skipped = self._texts, self._prompt(), 0
        self._check()
        if texts.token_ids:
            async for given in lanes.paced(texts.token_ids):
                self._add(Framed(given.ids, len(given.ids), False), 0)
        elif texts.chats or self._framing.as_chat:
            for chat in texts.chats or self._as_chats(prompt):
                ids = await tokenize(_without_generation_prompt(chat))
                self._add(Framed(ids, len(ids), False), 0)
        else:
            skipped = await self._read_texts(prompt)
        ids = await lanes.run(self._owner, self._tokens // _IDS_PER_COST, self._joined)
        cut = sum(each.cut for each in self._inputs)
        found = {
            f"were cut to the model's {self._limit} tokens": cut,
            "hold the padding token, which takes a position here and none in transformers": self._padded,
        }
        warnings = tuple(f"{count} of {len(self._inputs)} texts {what}." for what, count in found.items() if count)
        return ids, self._pooling(skipped), warnings

    @property
    def _limit(self) -> int:
        """The artifact's own, so that a small cache refuses a text and never changes its result."""
        return self._instance.artifact.manifest.limits.max_input_len

    def _check(self) -> None:
        texts = self._texts
        given = [name for name in ("texts", "token_ids", "chats") if getattr(texts, name)]
        if not given:
            raise InvalidArgument("PROMPT_EMPTY", f"There is nothing to {texts.task}. Give at least one text.")
        if given[1:]:
            raise InvalidArgument("INVALID_PROMPT", f"Give only one of {' and '.join(given)}.")
        if texts.second_texts and len(texts.second_texts) != len(texts.texts):
            raise InvalidArgument("INVALID_PROMPT", "second_texts must hold one text for each of texts.")
        if (texts.prompt or texts.prompt_name) and not texts.texts:
            raise InvalidArgument("INVALID_PROMPT", f"A prompt goes before texts, and {given[0]} are used as given.")
        if (length := max(map(len, (*texts.texts, *texts.second_texts)), default=0)) > self._longest:
            raise InvalidArgument(
                "PROMPT_TOO_LONG", f"A text has {length} characters; this model reads at most {self._longest}."
            )
        if (texts.dimensions or 0) > (width := self._pooler.widths(self._instance.spec.decoder.hidden_size)[-1]):
            raise InvalidArgument("INVALID_FIELD", f"dimensions is {texts.dimensions}, and the model has {width}.")

    def _prompt(self) -> str:
        texts, prompts = self._texts, self._framing.prompts
        if texts.prompt_name is None:
            return self._framing.default_prompt if texts.prompt is None else texts.prompt
        if texts.prompt is not None:
            raise InvalidArgument("INVALID_PROMPT", "Give only one of prompt and prompt_name.")
        if texts.prompt_name not in prompts:
            raise InvalidArgument(
                "UNKNOWN_PROMPT",
                f"The model has no prompt named {texts.prompt_name[:80]!r}. It has: {', '.join(prompts) or 'none'}. "
                "To use your own, give its text as prompt.",
            )
        return prompts[texts.prompt_name]

    def _pairs(self) -> Iterator[tuple[str, str | None]]:
        return itertools.zip_longest(self._texts.texts, self._texts.second_texts)

    def _as_chats(self, prompt: str) -> Iterator[Chat]:
        for first, second in self._pairs():
            yield Chat(
                tuple(
                    ChatMessage(each["role"], each["content"]) for each in self._framing.messages(prompt, first, second)
                )
            )

    async def _read_texts(self, prompt: str) -> int:
        """Returns how many of each one's first tokens are not pooled."""
        tokenizer, framing = self._instance.prompt_tokenizer, self._framing
        # A query comes with every document, and is tokenized once.
        known: dict[str, list[int]] = {}

        def frame(pairs: list[tuple[str, str | None]]) -> list[Framed]:
            new = list(dict.fromkeys(first for first, _ in pairs if first not in known))
            seconds = [second for _, second in pairs if second is not None]
            found = tokenizer.encode_many([framing.cased(text) for text in (*(prompt + own for own in new), *seconds)])
            known.update(zip(new, found, strict=False))
            others = itertools.chain(found[len(new) :], itertools.repeat(None))
            framed = [framing.frame(known[first], next(others), self._limit) for first, _ in pairs]
            for first in known.keys() - {pairs[-1][0]}:
                del known[first]
            return framed

        skipped = 0
        if prompt and not framing.pools_prompt:
            ids = await lanes.run(self._owner, len(prompt), tokenizer.encode, framing.cased(prompt), False)
            skipped = framing.unpooled_tokens(ids)
        for characters, pairs in _turns(self._pairs(), len(prompt)):
            for each in await lanes.run(self._owner, characters * tokenizer.character_cost, frame, pairs):
                self._add(each, skipped)
        return skipped

    def _add(self, text: Framed, skipped: int) -> None:
        which, limit = f"The text at index {len(self._inputs)}", self._instance.limits.max_input_len
        if len(text.ids) <= skipped:
            raise InvalidArgument("PROMPT_EMPTY", f"{which} has no tokens to pool.")
        if len(text.ids) > limit or (text.cut and not self._texts.truncate):
            raise InvalidArgument(
                "PROMPT_TOO_LONG",
                f"{which} has more tokens than the {limit} that this model takes. Shorten it, or raise max_input_len "
                "in the build (or kv_cache_tokens in the load, if that is the limit).",
            )
        self._tokens += len(text.ids)
        if self._tokens > MAX_IDS:
            raise InvalidArgument("LIMIT_EXCEEDED", f"The texts have over {MAX_IDS} tokens. Send fewer at once.")
        self._padded += self._framing.unplaced_id is not None and self._framing.unplaced_id in text.ids
        self._inputs.append(
            text if self._framing.pad_id is None else text._replace(ids=self._framing.unpadded(text.ids))
        )

    def _joined(self) -> list[int]:
        ids = list(itertools.chain.from_iterable(each.ids for each in self._inputs))
        if problem := outside_vocabulary(ids, self._instance.spec.decoder.vocab_size):
            raise InvalidArgument("TOKEN_OUT_OF_RANGE", f"A text {problem}.")
        return ids

    def _pooling(self, skipped: int) -> Pooling:
        texts, pooler = self._texts, self._pooler
        typed = texts.second_texts and self._framing.first_type_tokens is not None
        return Pooling(
            lengths=tuple(len(each.ids) for each in self._inputs),
            second_starts=tuple(each.second_start for each in self._inputs) if typed else (),
            skipped=skipped,
            dimensions=texts.dimensions or pooler.dimensions,
            normalize=texts.normalize or bool(texts.dimensions and pooler.normalizes),
            sigmoid=texts.task == "rerank" and pooler.sigmoid_scores,
        )


def _turns(pairs: Iterator[tuple[str, str | None]], prompt: int) -> Iterator[tuple[int, list[tuple[str, str | None]]]]:
    turn: list[tuple[str, str | None]] = []
    characters, previous = 0, None
    for first, second in pairs:
        turn.append((first, second))
        characters += _TEXT_COST + len(second or "") + (0 if first == previous else prompt + len(first))
        previous = first
        if characters >= _TURN_CHARACTERS:
            yield characters, turn
            turn, characters = [], 0
    if turn:
        yield characters, turn


def _without_generation_prompt(chat: Chat) -> Chat:
    variables = {"add_generation_prompt": False} | json_object(chat.template_variables or "", "template_variables")
    return msgspec.structs.replace(chat, template_variables=json.dumps(variables))
