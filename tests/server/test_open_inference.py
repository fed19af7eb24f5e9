import json
import sys

from helpers import ROOT, metric, uwcql

from uwcql.client.policy import OUTPUTS
from uwcql.serving import LocalPolicy, PolicyServer


def test_tritonclient_gets_health_metadata_and_inference(tiny_policy):
    with PolicyServer(tiny_policy, port=0, metrics_port=0, token="word") as server:
        seen = json.loads(uwcql(server.address, command=(sys.executable, ROOT / "tests/server/triton_user.py")).stdout)
        assert metric(server.metrics_url, "uwcql_decisions_total") == 2
    assert (seen["health"], seen["ready"], seen["server"]) == ([True, True], [True, False], "uwcql")
    assert seen["model"]["inputs"] == [{"name": "observation", "datatype": "FP32", "shape": ["-1", "2"]}]
    assert [output["name"] for output in seen["model"]["outputs"]] == list(OUTPUTS)
    policy, rows = LocalPolicy(tiny_policy), [[1100, 7], [900, 7]]
    assert seen["all"] == {name: getattr(policy.act(rows), name).tolist() for name in OUTPUTS}
    assert seen["all"]["action"] == [[25], [75]]
    assert seen["chosen"] == {"q_value": [-100 / 128 - 25 / 64, -100 / 128 - 75 / 64]}
    codes = ["NOT_FOUND", "INVALID_ARGUMENT", "INVALID_ARGUMENT", "UNAUTHENTICATED"]
    assert seen["refused"] == [f"StatusCode.{code}" for code in codes]
