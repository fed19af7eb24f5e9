"""The gRPC front ends."""
