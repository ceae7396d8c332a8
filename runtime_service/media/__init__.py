"""Reads the files that requests bring, in child processes under limits."""
