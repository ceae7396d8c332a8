"""The one path of a request, whichever protocol brought it: structs in, deltas out."""
