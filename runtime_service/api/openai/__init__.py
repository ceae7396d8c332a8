"""OpenAI's HTTP API: models, completions and chat completions."""
