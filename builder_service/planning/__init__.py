"""What a build will make, and every reason to refuse it that configs alone reveal. Imports no torch."""
