"""gRPC plumbing for both servers."""
