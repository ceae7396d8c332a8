"""The process that holds one executor, and the front's handle on it."""
