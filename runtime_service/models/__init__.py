"""The served models of one replica: loading, swapping and supervising them."""
