"""A real Prometheus scrapes the server after a remote evaluation."""

import json
import shutil
import subprocess
from pathlib import Path
from urllib.error import URLError
from urllib.parse import urlencode, urlsplit

import pytest
from helpers import ROOT, fetch, free_port, running, serving, uwcql, wait_for


@pytest.mark.skipif(not shutil.which("prometheus"), reason="needs the prometheus binary: apt-get install prometheus")
def test_promql_reads_back_the_uncertainty_of_an_evaluation(hopper_policy):
    address = f"127.0.0.1:{free_port()}"

    def query(expression):
        try:
            reply = json.loads(fetch(f"http://{address}/api/v1/query?{urlencode({'query': expression})}"))
        except URLError:  # still starting
            return []
        return [float(series["value"][1]) for series in reply["data"]["result"]]

    with serving(hopper_policy) as server:
        result = json.loads(uwcql("evaluate", server.address, "--json").stdout)
        shipped = (ROOT / "deploy/prometheus.yml").read_text()
        Path("prometheus.yml").write_text(shipped.replace("127.0.0.1:9464", urlsplit(server.metrics_url).netloc))
        options = ("--config.file=prometheus.yml", "--storage.tsdb.path=tsdb", f"--web.listen-address={address}")
        with running("prometheus", *options, stderr=subprocess.DEVNULL):
            decisions = wait_for(lambda: query('uwcql_decisions_total{model="hopper"}'))
            assert decisions == [sum(result["lengths"])]
            mean = query("uwcql_uncertainty_sum / uwcql_uncertainty_count")
            assert mean == [pytest.approx(result["mean_uncertainty"], rel=1e-5)]
            high = query('1 - uwcql_uncertainty_bucket{le="0.99"} / ignoring(le) uwcql_uncertainty_count')
            assert high == [pytest.approx(result["high_uncertainty_share"])]
            assert query('uwcql_model_info{env_id="Hopper-v5"}') == [1]
