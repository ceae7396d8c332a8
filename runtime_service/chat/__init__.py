"""Conversations, and how a model's template writes them."""
