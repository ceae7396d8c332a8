"""Tensor parallelism: a process for each rank, of which the first leads and the others replay its work."""
