"""The front's side of adapters: from a user's files to the store, and from a name to a pinned local file."""
