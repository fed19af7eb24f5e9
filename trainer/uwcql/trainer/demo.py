"""The whole job on the built-in dataset: train, export, serve, evaluate and scrape."""

import logging
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from uwcql.client import PolicyClient
from uwcql.evaluator import Evaluation, evaluate
from uwcql.protos import defaults
from uwcql.serving import PolicyServer
from uwcql.trainer.exporting import export
from uwcql.trainer.training import train

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Demo:
    policy_file: Path
    evaluation: Evaluation
    scraped_metrics: str


def run_demo(steps: int = defaults.DEMO_STEPS) -> Demo:
    """Everything stays in a new run folder, and the server takes free ports, so nothing of the user's is touched."""
    run = train(steps=steps)
    policy_file = export(run, run / defaults.POLICY_FILE)
    with PolicyServer(policy_file, port=0, metrics_port=0) as server, PolicyClient(server.address) as client:
        logger.info("Serving on %s, and evaluating against it", server.address)
        evaluation = evaluate(client)
        without_proxies = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with without_proxies.open(server.metrics_url, timeout=defaults.TIMEOUT_SECONDS) as reply:
            return Demo(policy_file, evaluation, reply.read().decode())
