"""The commands that run a server and check on it."""

import gc
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from uwcql.cli import display
from uwcql.cli.failures import reporting_errors
from uwcql.cli.options import FALLBACK_HELP, FALSE_ALARM_HELP, alarm_options
from uwcql.support import defaults

# `serve` reads this itself, with semicolons between models, because Typer would split it at the spaces of "0, 0".
FALLBACK_VARIABLE = "UWCQL_FALLBACK_ACTION"


def _setting(name: str, help: str, **details: Any) -> Any:
    """An option that may also come from the environment."""
    return Option(f"--{name}", envvar=f"UWCQL_{name.upper().replace('-', '_')}", help=help, **details)


PortOption = Annotated[int, _setting("port", "The server's gRPC port.")]
HealthPortOption = Annotated[int | None, _setting("health-port", "A port with health alone, in plaintext, for probes.")]


@reporting_errors()
def serve(
    policies: Annotated[
        list[str] | None,
        Argument(
            envvar="UWCQL_POLICY", metavar="[NAME=]POLICY...", help=f"Policy files. Default: {defaults.POLICY_FILE}."
        ),
    ] = None,
    host: Annotated[str, _setting("host", "The address to listen on, or unix:PATH.")] = defaults.HOST,
    port: PortOption = defaults.PORT,
    metrics_host: Annotated[str, _setting("metrics-host", "The address for Prometheus.")] = defaults.HOST,
    metrics_port: Annotated[int, _setting("metrics-port", "The port for Prometheus.")] = defaults.METRICS_PORT,
    health_port: HealthPortOption = None,
    grace: Annotated[float, _setting("grace", "Seconds that open episodes get at shutdown.")] = defaults.GRACE_SECONDS,
    false_alarm_rate: Annotated[float | None, _setting("false-alarm-rate", FALSE_ALARM_HELP)] = None,
    fallback_action: Annotated[
        list[str] | None,
        Option(
            metavar="[MODEL=]X,Y,...",
            help=f"{FALLBACK_HELP} With several models, name each one's. [env var: {FALLBACK_VARIABLE}]",
        ),
    ] = None,
    record: Annotated[Path | None, _setting("record", "Save episodes in this folder, for `calibrate`.")] = None,
    shadow: Annotated[
        list[str] | None, _setting("shadow", "A policy to compare in the background.", metavar="[MODEL=]POLICY")
    ] = None,
    tls_cert: Annotated[Path | None, _setting("tls-cert", "The server's certificate, in PEM form.")] = None,
    tls_key: Annotated[Path | None, _setting("tls-key", "Its private key.")] = None,
    client_ca: Annotated[Path | None, _setting("client-ca", "Require client certificates that this CA signed.")] = None,
    token_file: Annotated[
        Path | None, _setting("token-file", "Require the bearer token in this file, or in UWCQL_TOKEN.")
    ] = None,
    insecure: Annotated[bool, _setting("insecure", "Listen beyond loopback with neither TLS nor a token.")] = False,
) -> None:
    """Serve policies over gRPC, with Prometheus metrics, until Ctrl-C or SIGTERM. Port 0 picks a free port."""
    # numpy's BLAS would start a thread for each core, which takes time and memory and is never used.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from uwcql.serving import PolicyServer
    from uwcql.serving.telemetry.logs import log_as_json

    log_as_json()
    policies = policies or [defaults.POLICY_FILE]
    fallback_action = fallback_action or list(filter(None, os.environ.get(FALLBACK_VARIABLE, "").split(";")))
    server = PolicyServer(
        policies,
        host=host, port=port, metrics_host=metrics_host, metrics_port=metrics_port, health_port=health_port,
        grace=grace, record=record, shadow=shadow or (), **alarm_options(false_alarm_rate, fallback_action),
        tls_cert=tls_cert, tls_key=tls_key, client_ca=client_ca, insecure=insecure,
        token=token_file.read_text("utf-8-sig", "replace") if token_file else os.environ.get("UWCQL_TOKEN"),
    )  # fmt: skip
    with suppress(KeyboardInterrupt), server:  # a second signal ends the grace period
        print(f"Serving {', '.join(policies)} on {server.address}, with metrics at {server.metrics_url}")
        print(
            display.next_command("evaluate" if server.default_card.environment.id else "inspect", server.address),
            flush=True,
        )
        gc.freeze()  # all that was imported lives for ever, so no collection need stall a step to walk it
        while True:
            time.sleep(1)  # not for ever: a signal that lands on another thread is handled only when this one wakes
    if server.unsaved_recordings():
        raise Exit(1)  # the log has said how many


@reporting_errors()
def health(
    address: Annotated[str | None, Argument(help="The server's HOST:PORT. Default: this machine's.")] = None,
    port: PortOption = defaults.PORT,
    health_port: HealthPortOption = None,
) -> None:
    """Exit with 0 if a server reports that it is serving, and with 1 if not."""
    from uwcql.client import PolicyClient

    plaintext = PolicyClient(f"{defaults.HOST}:{health_port}") if health_port and not address else None
    with plaintext or PolicyClient.from_environment(address or f"{defaults.HOST}:{port}") as client:
        client.check_health()
    print("SERVING")
