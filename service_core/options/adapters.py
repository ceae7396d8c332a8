"""The kinds of adapter, which both the store's records and the adapters' files name."""

from typing import Literal

Kind = Literal["lora", "prompt_table"]
