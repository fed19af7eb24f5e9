"""The whole job on the built-in dataset: train, export, serve, evaluate with and without a fault, and scrape."""

import logging
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from uwcql.client import PolicyClient
from uwcql.evaluator import Evaluation, evaluate
from uwcql.evaluator.fault_spec import parse_fault
from uwcql.serving import PolicyServer
from uwcql.support import defaults
from uwcql.trainer.demo.fault_plot import plot_fault
from uwcql.trainer.exporting.from_run import export
from uwcql.trainer.training.starting import train

logger = logging.getLogger(__name__)

FAULT = "weak-motor:step=500"
PLOT = "alarm.png"


@dataclass(frozen=True)
class Demo:
    policy_file: Path
    evaluation: Evaluation
    plot: Path
    scraped_metrics: str


def run_demo(steps: int = defaults.DEMO_STEPS, device: str | None = None) -> Demo:
    """Train, export, serve and evaluate, and return what the demo shows.

    Everything stays in a new run folder, and the server takes free ports, so nothing of the user's is touched.
    """
    run = train(steps=steps, device=device)
    policy_file = export(run, run / defaults.POLICY_FILE)
    with PolicyServer(policy_file, port=0, metrics_port=0) as server, PolicyClient(server.address) as client:
        logger.info("Serving on %s, and evaluating against it", server.address)
        evaluation = evaluate(client, fault=FAULT)
        plot_fault(client, parse_fault(FAULT), run / PLOT)
        without_proxies = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with without_proxies.open(server.metrics_url, timeout=defaults.TIMEOUT_SECONDS) as reply:
            return Demo(policy_file, evaluation, run / PLOT, reply.read().decode())
