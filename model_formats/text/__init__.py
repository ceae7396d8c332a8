"""An artifact's tokenizer and chat template: what the runtime serves with, and what the builder verifies."""
