"""Turns checkpoints into verified, published artifacts."""
