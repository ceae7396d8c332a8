"""Decides what each step computes, and where its keys and values go. Lists and integers only: no tensors."""
