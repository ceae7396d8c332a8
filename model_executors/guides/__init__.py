"""Guided output: llguidance says which tokens a schema, pattern or choice list allows next.

A grammar is a caller's program, and can make llguidance crash, hang or fill the memory. So it runs only in child
processes, which also lets masks be computed in parallel.
"""
