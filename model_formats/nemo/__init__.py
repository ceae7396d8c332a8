"""The containers of NeMo checkpoints, which hold base models and adapters alike."""
