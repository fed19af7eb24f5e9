"""The Python client of a uwcql server. It needs only numpy and grpcio."""

from uwcql.client.asynchronous import AsyncPolicyClient
from uwcql.client.policy import Episode, Policy, Step
from uwcql.client.remote import PolicyClient
from uwcql.protos.errors import PolicyError

__all__ = ["AsyncPolicyClient", "Episode", "Policy", "PolicyClient", "PolicyError", "Step"]
