"""Our own gRPC services."""
