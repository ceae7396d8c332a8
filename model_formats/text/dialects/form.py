"""What one request allows its reply to be. The parser and the grammar are both made from this."""

from typing import Literal

import msgspec

from model_formats.text.dialects.table import Dialect

# Where the prompt leaves the model: free to reason, inside its reasoning, past it, or in the middle of its text.
Start = Literal["fresh", "reasoning", "reasoned", "text"]
ToolChoice = Literal["auto", "none", "required"]


class Function(msgspec.Struct, frozen=True, array_like=True):
    name: str
    # A JSON schema.
    parameters: str = "{}"
    # If not, keywords that no grammar can enforce are passed over instead of refused.
    strict: bool = True


class ReplyForm(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    dialect: Dialect
    start: Start = "fresh"
    # With the choice `none`, they may not be called.
    functions: tuple[Function, ...] = ()
    choice: ToolChoice = "auto"
    parallel: bool = True
    max_reasoning_tokens: int | None = None
    # The option that guides the answer, if one does.
    guide: str = ""

    @property
    def may_call(self) -> bool:
        return bool(self.functions) and self.choice != "none"

    @property
    def may_reason(self) -> bool:
        return bool(self.dialect.reasoning_open) and self.start == "fresh"

    @property
    def calls_follow_text(self) -> bool:
        return not (self.dialect.leads or self.guide)

    @property
    def needs_grammar(self) -> bool:
        return bool(self.functions or self.guide) or self.max_reasoning_tokens is not None
