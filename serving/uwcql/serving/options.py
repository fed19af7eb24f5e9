"""A server's settings. docs/serving.md and docs/deployment.md explain them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from uwcql.protos.errors import UwcqlError
from uwcql.serving.runtime.alarm import Fallback
from uwcql.support import defaults

File = str | Path


@dataclass(frozen=True)
class ServerOptions:
    host: str = defaults.HOST
    port: int = defaults.PORT
    metrics_port: int = defaults.METRICS_PORT
    metrics_host: str = defaults.HOST
    health_port: int | None = None
    grace: float = defaults.GRACE_SECONDS

    false_alarm_rate: float = defaults.FALSE_ALARM_RATE
    fallback_action: Mapping[str, Fallback] | Fallback | None = None
    record: File | None = None
    shadow: Sequence[File] | File = ()

    tls_cert: File | None = None
    tls_key: File | None = None
    client_ca: File | None = None
    token: str | None = field(default=None, repr=False)
    insecure: bool = False

    def __post_init__(self) -> None:
        for port in (self.port, self.metrics_port, self.health_port or 0):
            if not 0 <= port < 2**16:
                raise UwcqlError(f"Ports go from 0 to 65535, and {port} is not one.")
        if not 0 <= self.grace < math.inf:
            raise UwcqlError(f"The grace period must be 0 seconds or more, not {self.grace}.")
        if bool(self.tls_cert) != bool(self.tls_key) or (self.client_ca and not self.tls_cert):
            raise UwcqlError("TLS needs both --tls-cert and --tls-key, and so does --client-ca.")
