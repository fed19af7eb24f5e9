"""What a fault cost, and whether the alarm caught it."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from uwcql.evaluator.fault_spec import FaultSpec
from uwcql.evaluator.success import Success
from uwcql.evaluator.watching import EpisodeRecord, Trace, success, traces
from uwcql.protos.card import normalized_score
from uwcql.protos.policy_pb2 import ReferenceReturns

# An alarm is prompt within this many steps of the onset.
PROMPT_STEPS = 50
_SHOWN_SUSPECTS = 5


@dataclass(frozen=True)
class FaultReport:
    """The results of the episodes that were run with a fault.

    Alarm shares are of the episodes that lasted until the fault. An alarm from before it counts as a miss.
    """

    spec: str
    onset: int
    returns: list[float]
    return_lost: float
    score_lost: float | None
    episodes_reached: int
    delays: list[int | None]
    alarm_share: float | None
    prompt_alarm_share: float | None
    median_delay: float | None
    suspects: dict[str, int]
    traces: list[Trace]
    success: Success | None


def fault_report(
    spec: FaultSpec, healthy: Sequence[EpisodeRecord], faulty: Sequence[EpisodeRecord], references: ReferenceReturns
) -> FaultReport:
    returns = [episode.total_reward for episode in faulty]
    means = statistics.fmean(episode.total_reward for episode in healthy), statistics.fmean(returns)
    before, after = (normalized_score(mean, references) for mean in means)
    reached = sum(episode.length > spec.step for episode in faulty)
    delays = [
        None if (fired := episode.alarm_step) is None or fired <= spec.step else fired - spec.step for episode in faulty
    ]
    caught = [delay for delay in delays if delay]
    suspects = Counter(episode.suspects[0] for episode, delay in zip(faulty, delays, strict=True) if delay)
    return FaultReport(
        spec=str(spec),
        onset=spec.step,
        returns=returns,
        return_lost=means[0] - means[1],
        score_lost=None if before is None or after is None else before - after,
        episodes_reached=reached,
        delays=delays,
        alarm_share=len(caught) / reached if reached else None,
        prompt_alarm_share=sum(delay <= PROMPT_STEPS for delay in caught) / reached if reached else None,
        median_delay=statistics.median(caught) if caught else None,
        suspects=dict(suspects.most_common(_SHOWN_SUSPECTS)),
        traces=traces(faulty),
        success=success(faulty),
    )
