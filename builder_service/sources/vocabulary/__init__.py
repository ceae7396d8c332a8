"""Tokenizers of other libraries, rebuilt for `tokenizers` so that they give the same ids and text."""
