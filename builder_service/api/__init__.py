"""The gRPC services. Protobuf messages go no further than this package."""
