"""The contracts that all parts share: the gRPC service and its limits, the policy file, and errors."""
