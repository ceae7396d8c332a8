"""Pictures: what a prompt makes of one, and transformers' processor and tower for it."""
