"""Serves artifacts over gRPC."""
