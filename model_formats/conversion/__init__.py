"""From a source's tensors to a checkpoint's, for a build and for an update of a served model alike."""
