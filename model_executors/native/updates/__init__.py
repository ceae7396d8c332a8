"""New weights for a running model, from a trainer or from an artifact of the same shape."""
