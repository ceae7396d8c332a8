"""From hidden states to tokens, on the device and in batches."""
