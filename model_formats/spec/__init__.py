"""What a model computes, and the tensors that this takes. Imports no torch."""
