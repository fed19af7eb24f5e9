"""Running a policy file, in this process or behind gRPC."""

import uwcql.support.no_telemetry  # noqa: F401
from uwcql.serving.runtime.local import LocalPolicy
from uwcql.serving.server import PolicyServer

__all__ = ["LocalPolicy", "PolicyServer"]
