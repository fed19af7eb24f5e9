import json
import os
import socket
import subprocess
from pathlib import Path

import pytest
import trustme
from helpers import UWCQL, free_port, metric, refusal, serving, uwcql

from uwcql.client import PolicyClient
from uwcql.protos.errors import UwcqlError
from uwcql.serving import PolicyServer
from uwcql.serving.transports.grpc import access

ROW = [1234.5, 7.0]
FREE = {"port": 0, "metrics_port": 0, "grace": 0}
TLS = {"tls_cert": "server.pem", "tls_key": "server.key"}


@pytest.fixture
def _certificates():
    authority = trustme.CA()
    authority.cert_pem.write_to_path("ca.pem")
    trustme.CA().cert_pem.write_to_path("other-ca.pem")
    for name, issuer in (("server", authority), ("client", authority), ("stranger", trustme.CA())):
        issued = issuer.issue_cert("127.0.0.1")
        issued.cert_chain_pems[0].write_to_path(f"{name}.pem")
        issued.private_key_pem.write_to_path(f"{name}.key")


def refused(address, **settings):
    with PolicyClient(address, timeout=0.5, **settings) as client:
        return refusal(client.act, ROW)


@pytest.mark.usefixtures("_certificates", "_short_retries")
def test_tls_checks_the_server(tiny_policy):
    with PolicyServer(tiny_policy, **FREE, **TLS) as server:
        with PolicyClient(server.address, server_ca="ca.pem") as client:
            assert client.episode().act(ROW).action == 0
        assert "may need TLS" in refused(server.address)[1]
        assert "certificate" in refused(server.address, server_ca="other-ca.pem")[1]


@pytest.mark.usefixtures("_certificates", "_short_retries")
def test_mutual_tls_checks_the_client_and_probes_get_a_plaintext_port(tiny_policy):
    with PolicyServer(tiny_policy, **FREE, **TLS, client_ca="ca.pem", health_port=0) as server:
        variables = {"UWCQL_SERVER_CA": "ca.pem", "UWCQL_CLIENT_CERT": "client.pem", "UWCQL_CLIENT_KEY": "client.key"}
        assert uwcql("health", server.address, env=variables).stdout == "SERVING\n"
        for identity in ({}, {"certificate": "stranger.pem", "key": "stranger.key"}):
            assert refused(server.address, server_ca="ca.pem", **identity)[0] == "UNAVAILABLE"
        with PolicyClient(server.health_address) as probe:
            probe.check_health()
            assert refusal(probe.act, ROW)[0] == "UNIMPLEMENTED"


@pytest.mark.usefixtures("_certificates")
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tls_cert": "server.pem"}, "both --tls-cert and --tls-key"),
        ({"client_ca": "ca.pem"}, "so does --client-ca"),
        (TLS | {"tls_key": "client.key"}, "the key is not the certificate's"),
        (TLS | {"tls_key": "absent.key"}, "No such file"),
        ({"token": " \n"}, "A token must be"),
    ],
)
def test_bad_credentials_stop_the_start(tiny_policy, options, cause):
    with pytest.raises(UwcqlError, match=cause):
        PolicyServer(tiny_policy, **FREE, **options)


def test_a_token_guards_all_but_health_and_stays_out_of_the_log(tiny_policy):
    Path("token").write_text("s3cret-word\n")
    with serving(tiny_policy, "--token-file", "token", stderr=subprocess.PIPE) as server:
        with PolicyClient(server.address, token="s3cret-word") as client:
            assert client.episode().act(ROW).action == client.act(ROW).action
            refusal(client.act, [*ROW, 1234.5])
        for token in (None, "s3cret-wor"):
            with PolicyClient(server.address, token=token) as client:
                client.check_health()
                calls = [(client.act, ROW), (client.episode().act, ROW), (client.score, ROW, [1]), (client.info,)]
                assert {refusal(*call)[0] for call in calls} == {"UNAUTHENTICATED"}
        assert metric(server.metrics_url, "uwcql_errors_total", code="UNAUTHENTICATED") == 8
        server.terminate()
        log = server.communicate(timeout=30)[1]
    assert all({"time", "level", "event"} <= json.loads(line).keys() for line in log.splitlines())
    assert "s3cret" not in log
    assert "1234.5" not in log


def test_listening_beyond_loopback_needs_protection_or_a_flag(tiny_policy, monkeypatch):
    asked = []
    monkeypatch.setattr(
        access, "bind", lambda server, address, *_: asked.append(address) or server.add_insecure_port("127.0.0.1:0")
    )
    for host in ("0.0.0.0", "::"):
        with pytest.raises(UwcqlError, match="--insecure"):
            PolicyServer(tiny_policy, host=host, **FREE)
    assert not asked
    for permission in ({"insecure": True}, {"token": "word"}):
        with PolicyServer(tiny_policy, host="0.0.0.0", **FREE, **permission) as server:
            assert server.metrics_url.startswith("http://127.0.0.1:")
    assert asked == ["0.0.0.0:0"] * 2


@pytest.mark.skipif(not hasattr(socket, "AF_UNIX"), reason="needs Unix sockets")
def test_a_unix_socket_serves_and_is_not_taken_over(tiny_hopper):
    with serving(tiny_hopper, env=os.environ | {"UWCQL_HOST": "unix:policy.sock"}) as server:
        assert "Hopper-v5" in uwcql("evaluate", server.address, "--episodes", 1, command=UWCQL).stdout
        second = uwcql("serve", tiny_hopper, "--host", server.address, "--metrics-port", free_port(), status=1)
        assert "Another server is listening" in second.stderr
