"""Reading and collecting datasets, training policies on them, and exporting and judging those policies."""

import importlib
from typing import TYPE_CHECKING, Any

import uwcql.support.no_telemetry  # noqa: F401

if TYPE_CHECKING:
    from uwcql.trainer.data.collecting import collect
    from uwcql.trainer.data.loading import load_dataset
    from uwcql.trainer.estimation.estimating import estimate
    from uwcql.trainer.exporting.from_run import export
    from uwcql.trainer.exporting.recalibrating import calibrate
    from uwcql.trainer.sweeps.running import sweep
    from uwcql.trainer.training.starting import train

__all__ = ["calibrate", "collect", "estimate", "export", "load_dataset", "sweep", "train"]

_MODULES = {
    "calibrate": "exporting.recalibrating",
    "collect": "data.collecting",
    "estimate": "estimation.estimating",
    "export": "exporting.from_run",
    "load_dataset": "data.loading",
    "sweep": "sweeps.running",
    "train": "training.starting",
}


def __getattr__(name: str) -> Any:
    # Each function is imported on demand, so that reading or collecting data does not wait for torch.
    if name not in _MODULES:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
