"""A model that transformers' own modules compute, with our attention, linear maps and experts put in."""
