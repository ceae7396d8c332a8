"""Turns a scheduled step into forward passes on the device, launched or replayed."""
