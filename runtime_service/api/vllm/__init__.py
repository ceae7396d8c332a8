"""What vLLM's server adds to OpenAI's API."""
