"""The convert stage: any source becomes an artifact's checkpoint, tokenizer and generation defaults."""

from builder_service.convert.conversion import Conversion, plan_conversion

__all__ = ["Conversion", "plan_conversion"]
