"""New weights for a served model, in place: receiving them, committing them, and knowing when they are lost."""
