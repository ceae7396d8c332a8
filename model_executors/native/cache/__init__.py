"""The KV cache: its memory on the device, its size, and which sequence holds which page."""
