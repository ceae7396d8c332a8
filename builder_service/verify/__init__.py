"""Runs an artifact in its real executor, and compares its logits with the source model's under transformers."""
