"""What a build or a load may ask for, and the checking of callers' values."""
