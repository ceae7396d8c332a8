"""What the builder and the runtime both need."""
