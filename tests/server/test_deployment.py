"""The files under deploy/, with a real Prometheus and Kubernetes' schemas."""

import json
import re
import subprocess
from pathlib import Path
from urllib.error import URLError
from urllib.parse import urlencode, urlsplit

import kubernetes_validate
import pytest
import yaml
from helpers import ROOT, fetch, free_port, needs, running, serving, uwcql, wait_for

from uwcql.client import PolicyClient
from uwcql.evaluator import evaluate

DEPLOY = ROOT / "deploy"


@pytest.fixture
def watched(tiny_policy, gentler_policy):
    """A server with a shadow, and a function that queries the Prometheus that scrapes it."""
    address = f"127.0.0.1:{free_port()}"

    def query(expression):
        try:
            reply = json.loads(fetch(f"http://{address}/api/v1/query?{urlencode({'query': expression})}"))
        except URLError:  # still starting
            return []
        return [float(series["value"][1]) for series in reply["data"]["result"]]

    with serving(tiny_policy, "--shadow", gentler_policy) as server:
        shipped = (DEPLOY / "prometheus.yml").read_text().replace("5s", "500ms")
        Path("prometheus.yml").write_text(shipped.replace("127.0.0.1:9464", urlsplit(server.metrics_url).netloc))
        Path("alerts.yml").write_text((DEPLOY / "alerts.yml").read_text().replace("for: 1m", "for: 1s"))
        options = ("--config.file=prometheus.yml", "--storage.tsdb.path=tsdb", f"--web.listen-address={address}")
        with running("prometheus", *options, stderr=subprocess.DEVNULL), PolicyClient(server.address) as client:
            wait_for(lambda: query("uwcql_decisions_total"))
            yield client, query


@needs("prometheus")
def test_prometheus_reads_an_evaluation_back_fills_the_dashboard_and_alerts_on_a_fault(watched):
    client, query = watched
    result = evaluate(client, episodes=20)
    wait_for(lambda: query('uwcql_decisions_total{model="point"}') == [sum(result.lengths)])
    assert query("uwcql_uncertainty_sum / uwcql_uncertainty_count") == [
        pytest.approx(result.mean_uncertainty, rel=1e-5)
    ]
    high = query('1 - uwcql_uncertainty_bucket{le="0.99"} / ignoring(le) uwcql_uncertainty_count')
    assert high == [pytest.approx(result.high_uncertainty_share)]
    assert not query("ALERTS")

    assert evaluate(client, fault="noise:step=1").fault.alarm_share == 1
    wait_for(lambda: query('ALERTS{alertname="UwcqlAlarms", alertstate="firing", model="point"}'))
    panels = json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]
    for target in (target for panel in panels for target in panel["targets"]):
        values = query(target["expr"].replace("$model", ".*").replace("$__rate_interval", "1m"))
        assert values, target
        assert all(value >= 0 for value in values), target  # which NaN is not


@needs("promtool")
def test_the_alert_rules_pass_their_unit_tests_and_the_configurations_parse():
    uwcql("test", "rules", DEPLOY / "alerts.test.yml", command=["promtool"])
    uwcql("check", "config", *DEPLOY.glob("prometheus*.yml"), command=["promtool"])


def test_the_manifests_fit_kubernetes_schemas():
    manifests = list(yaml.safe_load_all((DEPLOY / "kubernetes/uwcql.yml").read_text()))
    assert [each["kind"] for each in manifests] == [
        "Deployment",
        "Service",
        "HorizontalPodAutoscaler",
        "PodDisruptionBudget",
    ]
    for manifest in manifests:
        kubernetes_validate.validate(manifest, "1.34", strict=True)
    manifests[0]["spec"]["template"]["spec"]["containers"][0]["readinessProbe"]["grpc"]["prot"] = 1
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(manifests[0], "1.34", strict=True)


def test_each_way_of_scraping_gives_the_job_that_the_rules_and_the_dashboard_select():
    queries = (DEPLOY / "alerts.yml").read_text() + (DEPLOY / "grafana/dashboard.json").read_text()
    [job] = set(re.findall(r'job=\\?"(\w+)', queries))
    pod = next(yaml.safe_load_all((DEPLOY / "kubernetes/uwcql.yml").read_text()))["spec"]["template"]
    scrapes = [yaml.safe_load(path.read_text())["scrape_configs"][0] for path in DEPLOY.glob("prometheus*.yml")]
    assert [pod["metadata"]["labels"]["job"], *(scrape["job_name"] for scrape in scrapes)] == [job] * 3


def test_compose_mounts_files_that_exist_and_publishes_on_loopback_only():
    services = yaml.safe_load((DEPLOY / "compose.yml").read_text())["services"].values()
    mounted = [volume.split(":")[0] for service in services for volume in service["volumes"] if volume.startswith("./")]
    assert len(mounted) == 5
    assert all((DEPLOY / path).is_file() for path in mounted)
    assert all(port.startswith("127.0.0.1:") for service in services for port in service["ports"])
