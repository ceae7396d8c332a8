"""A request's pictures: where they stand in its prompt, and the rows that they take."""

import contextlib

import msgspec
from msgspec.structs import replace

from model_executors.protocol import Picture, TensorFile
from model_formats.pictures.settings import Pictures
from runtime_service.chat.conversation import Chat, ChatMessage, ContentPart
from runtime_service.chat.templating import in_call_order, json_object
from runtime_service.media.image import Images
from runtime_service.models.instance import ModelInstance
from runtime_service.requests.inputs import Request
from service_core.errors import InvalidArgument
from service_core.rpc.limits import MAX_IMAGES, too_many


class Shown(msgspec.Struct, frozen=True):
    """A request's pictures, and the placeholder text of each, in the order of the prompt."""

    settings: Pictures
    pictures: tuple[Picture, ...]
    texts: tuple[str, ...]

    @property
    def own_rows(self) -> int:
        """The rows that a picture adds without having placeholder tokens in the prompt."""
        return 0 if self.settings.entry == "tokens" else self.pictures[0].rows

    @property
    def virtual_tokens(self) -> int:
        return self.own_rows if self.settings.entry == "prompt_table" else 0

    @property
    def replaces_prompt(self) -> bool:
        return self.settings.entry == "encoder_output"

    def expand(self, text: str) -> str:
        return text if self.own_rows else self.settings.expand(text, self.texts)


async def read_pictures(
    images: Images, instance: ModelInstance, request: Request, held: contextlib.ExitStack
) -> tuple[Request, Shown | None]:
    """Also gives the request with its prompt in the form that the model takes."""
    if not request.images and not (request.chat and request.chat.images):
        return request, None
    if (settings := instance.pictures) is None:
        raise sees_nothing()
    _check(request)
    request = _for_chat_model(instance, settings, request) if settings.entry == "tokens" else _alone(settings, request)
    sent = request.chat.images if request.chat else request.images
    files = Chat(tuple(in_call_order(request.chat.messages))).images if request.chat else sent
    if len(files) > MAX_IMAGES:
        raise too_many("The chat", len(files), "images", MAX_IMAGES)
    pictures, texts, rows = [], [], 0
    for index, data in enumerate(files):
        try:
            image = await images.read(data, instance.folder / "tokenizer", instance.scratch, held)
        except InvalidArgument as error:
            message = f"The picture at index {sent.index(data)} is refused. {error}"
            raise InvalidArgument(error.reason, message) from None
        pictures.append(Picture(file=TensorFile(image.processed.digest, image.path), rows=image.processed.rows))
        texts.append(image.processed.text)
        # The others need not be decoded.
        if (rows := rows + image.processed.rows) > (most := instance.limits.max_input_len):
            raise InvalidArgument(
                "PROMPT_TOO_LONG",
                f"The pictures up to index {index} take {rows} tokens; this model takes at most {most}. Send fewer "
                "or smaller ones, or raise max_input_len and max_seq_len in the build.",
            )
    return request, Shown(settings, tuple(pictures), tuple(texts))


def sees_nothing() -> InvalidArgument:
    return _invalid(
        "This model takes no pictures: its artifact has no vision tower. If its source has one, the build's notes say "
        "why; a builder needs enginehouse[pictures]."
    )


def _check(request: Request) -> None:
    others = {
        "encoder_output": request.encoder_output,
        "prompt_table": request.prompt_table or None,
        "prompt_embeddings": request.prompt_embeddings,
        "truncate_prompt_tokens": request.options.truncate_prompt_tokens,
    }
    if given := [name for name, value in others.items() if value is not None]:
        raise _invalid(f"Pictures cannot be used with {' or '.join(given)}.")
    if request.images and request.chat and request.chat.images:
        raise _invalid("Give pictures in images or as parts of messages, not both.")


def _for_chat_model(instance: ModelInstance, settings: Pictures, request: Request) -> Request:
    """Token ids, and a text that marks its pictures' places, are used as given."""
    chat, text = request.chat, request.text or ""
    if not request.images or request.token_ids is not None or settings.marker in text:
        return request
    if chat is None and instance.prompt_tokenizer.chat is None:
        return replace(request, text=settings.marker * len(request.images) + text)
    chat = chat or Chat((ChatMessage("user", text),))
    messages = list(chat.messages)
    if not (asking := [index for index, message in enumerate(messages) if message.role == "user"]):
        raise _invalid("images go into the last user message, and the chat has none.")
    last = messages[asking[-1]]
    parts = [*(ContentPart(image=data) for data in request.images), *[ContentPart(last.text)] * bool(last.text)]
    messages[asking[-1]] = replace(last, content="", parts=tuple(parts))
    return replace(request, text=None, images=(), chat=replace(chat, messages=tuple(messages)))


def _alone(settings: Pictures, request: Request) -> Request:
    """For a model that reads one picture. HTTP has no other way to send one than a chat, so one turn is taken."""
    if chat := request.chat:
        plain = Chat(chat.messages, tool_choice=chat.tool_choice, parallel_tool_calls=chat.parallel_tool_calls)
        if (
            [message.role for message in chat.messages] != ["user"]
            or json_object(chat.template_variables or "", "template_variables")
            or chat.tool_choice == "required"
            or replace(chat, template_variables=None, split_reasoning=None) != plain
        ):
            raise _invalid("With a picture, this model takes one user message, and no tools, reasoning or variables.")
        request = replace(request, chat=None, text=chat.messages[0].text, images=request.images or tuple(chat.images))
    if len(request.images) > 1:
        raise InvalidArgument("PICTURE_COUNT", f"This model reads one picture at a time, not {len(request.images)}.")
    if settings.entry == "encoder_output" and (request.text or request.token_ids is not None):
        raise _invalid("This model reads a picture and no text. To begin its answer, give decoder_prefix.")
    return request


def _invalid(message: str) -> InvalidArgument:
    return InvalidArgument("INVALID_PROMPT", message)
