"""Drafts of a sequence's next tokens, which the model checks in one pass."""
