"""Child processes, the channels to them, and their working folders."""
