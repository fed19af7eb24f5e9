"""From a dataset to a policy file, and to evidence about it."""

import importlib
import os
from typing import TYPE_CHECKING, Any

import uwcql.serving  # noqa: F401  (turns onnxruntime's telemetry off before anything here can import it)

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # Minari downloads through huggingface_hub

if TYPE_CHECKING:
    from uwcql.trainer.calibrating import calibrate
    from uwcql.trainer.data.collecting import collect
    from uwcql.trainer.data.loading import load_dataset
    from uwcql.trainer.estimation.estimating import estimate
    from uwcql.trainer.exporting import export
    from uwcql.trainer.sweeps.running import sweep
    from uwcql.trainer.training import train

__all__ = ["calibrate", "collect", "estimate", "export", "load_dataset", "sweep", "train"]

_MODULES = {
    "calibrate": "calibrating",
    "collect": "data.collecting",
    "estimate": "estimation.estimating",
    "export": "exporting",
    "load_dataset": "data.loading",
    "sweep": "sweeps.running",
    "train": "training",
}


def __getattr__(name: str) -> Any:
    # On demand, so that reading or collecting data does not wait for torch.
    if name not in _MODULES:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
