"""The settings that are left to the machine."""

import torch

from uwcql.trainer.hardware.cpu import cpu_precision
from uwcql.trainer.hardware.gpus import choose_device
from uwcql.trainer.settings.config import TrainConfig

# An update's products are small, so more threads gain little, and all of them stall when one loses its core.
MAX_AUTOMATIC_THREADS = 2
AUTOMATIC = {"history": "auto", "device": "auto", "precision": "auto", "threads": 0}


def resolve_hardware(config: TrainConfig) -> TrainConfig:
    """Replace each automatic setting by its value on this machine."""
    device = choose_device(config.device)
    precision = config.precision
    if precision == "auto":
        # bfloat16 would round away much of an action's move from one step to the next.
        precision = cpu_precision() if device == "cpu" and config.history == 0 else "float32"
    threads = config.threads or min(torch.get_num_threads(), MAX_AUTOMATIC_THREADS)
    return config.model_copy(update={"device": device, "precision": precision, "threads": threads})
