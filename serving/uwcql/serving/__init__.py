"""Running a policy file, in this process or behind gRPC."""

import os

# onnxruntime reports usage to its vendor unless this is set before it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

from uwcql.serving.local import LocalPolicy
from uwcql.serving.server import PolicyServer

__all__ = ["LocalPolicy", "PolicyServer"]
