"""What models and adapters are, and the files that hold them."""
