"""The contracts that all parts share: the gRPC service, the model card, errors and defaults."""
