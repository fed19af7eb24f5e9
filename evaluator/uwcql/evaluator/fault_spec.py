"""A fault as users type it: `KIND`, or `KIND:step=N,severity=X,index=N` with any of the three."""

import math
import re
from dataclasses import dataclass, replace
from functools import partial

from uwcql.evaluator.environments import make_environment
from uwcql.evaluator.faults import FAULTS
from uwcql.evaluator.rollout import Wrap
from uwcql.protos.errors import UwcqlError
from uwcql.protos.policy_pb2 import Environment, ModelCard
from uwcql.support import defaults


@dataclass(frozen=True)
class FaultSpec:
    kind: str
    step: int = defaults.FAULT_STEP
    severity: float | None = None
    index: int | None = None

    def __str__(self) -> str:
        severity = FAULTS[self.kind].default_severity if self.severity is None else self.severity
        options = {"step": self.step, "severity": severity, "index": self.index}
        return f"{self.kind}:{','.join(f'{name}={value}' for name, value in options.items() if value is not None)}"

    def wrapper(self, card: ModelCard) -> Wrap:
        """A function that wraps an environment in this fault, scaled to the card's sensor deviations."""
        # The card of a run that is not exported has no deviations yet. It only comes here from `check`.
        deviations = card.observation_deviations[:] or 1.0
        return partial(
            FAULTS[self.kind], step=self.step, severity=self.severity, index=self.index, deviations=deviations
        )

    def check(self, environment: Environment, card: ModelCard) -> None:
        """Raise if the fault cannot run in this environment, before any time is spent on the healthy episodes."""
        with make_environment(environment) as env:
            self.wrapper(card)(env).reset(seed=0)
            if env.spec and (limit := env.spec.max_episode_steps) and self.step >= limit:
                raise UwcqlError(
                    f"The fault starts after {self.step} steps, and {environment.id} ends by step {limit}. "
                    f"Start it sooner, as in {replace(self, step=limit // 2)}."
                )


def parse_fault(text: str) -> FaultSpec:
    kind, *options = re.split(r"[:,;]", text.lower())
    kind = re.sub(r"[\s_]+", "-", kind.strip())
    if kind not in FAULTS:
        raise UwcqlError(f"There is no fault {kind!r}. Choose from {', '.join(FAULTS)}.")
    fault = FAULTS[kind]
    known = ["step", *["severity"] * (fault.default_severity is not None), *["index"] * (fault.part is not None)]
    values: dict[str, float] = {}
    for option in filter(str.strip, options):
        name, _, value = (part.strip() for part in option.partition("="))
        if name not in known or name in values:
            raise UwcqlError(
                f"The fault {kind} takes {', '.join(f'{name}=' for name in known)} once each, not {option!r}."
            )
        values[name] = _parse_number(name, value, *(fault.severities if name == "severity" else (int, 0, math.inf)))
    index = values.get("index")
    return FaultSpec(
        kind,
        int(values.get("step", defaults.FAULT_STEP)),
        values.get("severity"),
        index if index is None else int(index),
    )


def _parse_number(name: str, text: str, kind: type[float], least: float, most: float) -> float:
    try:
        if least <= (number := kind(text)) <= most:
            return number
    except ValueError:
        pass
    what = "a whole number" if kind is int else "a number"
    limits = f"of {least:g} or more" if most == math.inf else f"from {least:g} to {most:g}"
    raise UwcqlError(f"The fault's {name} must be {what} {limits}, not {text!r}.")
