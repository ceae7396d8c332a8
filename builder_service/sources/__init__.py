"""Readers of source checkpoints."""
