"""An artifact's `checkpoint/`: each stack's spec and rank files. Only `reader` and `writer` import torch."""
