"""The gRPC transport: our own service, the Open Inference Protocol, health, and who may connect."""
