"""Checkpoints that were published quantized. `schemes` imports no torch, so a config is checked before a download."""
