"""A dialect says how a model writes tool calls and reasoning. The same data drives the parser and the grammar."""
