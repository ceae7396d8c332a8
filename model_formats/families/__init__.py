"""Model families: how a source's config and tensor names map onto the checkpoint format."""
