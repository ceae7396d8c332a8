"""Every call of the SDK, written once as a coroutine; one module for each service."""
