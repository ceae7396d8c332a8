"""Embeddings and classifiers' logits. A text is scheduled like a prompt, and its one output is a vector."""
