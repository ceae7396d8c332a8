"""The KV cache: what layers need of it, its memory on the device, its size, and which sequence holds which page."""
