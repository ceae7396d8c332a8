"""The HTTP port, and what its APIs share."""
