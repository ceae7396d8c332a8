"""Python's garbage collector, set for a process that serves requests."""

import gc


def relax_garbage_collection() -> None:
    """With the defaults, full collections over thousands of live requests would stall steps."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
