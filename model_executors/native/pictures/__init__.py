"""Pictures: where their rows lie in a prompt, and the tower that computes them."""
