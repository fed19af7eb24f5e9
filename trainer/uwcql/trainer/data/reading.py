"""What a user says about how their data is to be read."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Reading:
    """Every reader takes one.

    Attributes:
        env_id: the environment that the user named, which gives a time limit.
        columns: names or patterns by role, as `checked_columns` gives them.
        reward: a formula for the reward, which replaces any reward in the data.
        continuous: take the actions for continuous ones, however few values they have.
        repairs: mend what loggers and replay buffers get wrong. Runs of release 0.1.0 began on unmended rows, and can
            resume only on those.
    """

    env_id: str | None = None
    columns: Mapping[str, list[str]] = field(default_factory=dict)
    reward: str | None = None
    continuous: bool = False
    repairs: bool = True
