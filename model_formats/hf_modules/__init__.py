"""A model that transformers' own modules compute: how it is made, and whether it can run on packed tokens."""
