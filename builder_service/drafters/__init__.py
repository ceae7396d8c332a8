"""The `drafter` of a build: reading one of each kind, checking that it fits the model, and measuring its acceptance."""
