"""A run's dynamics model, which is fitted once and then read from its folder."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.metadata import version

import safetensors.torch
from torch import Tensor

from uwcql.protos.errors import UwcqlError
from uwcql.trainer.dynamics.fitting import fit_dynamics
from uwcql.trainer.dynamics.model import DynamicsModel
from uwcql.trainer.hardware.cpu import cpu_precision
from uwcql.trainer.runs.folder import DYNAMICS, ENSEMBLE, RunFolder


def kept_part(run: RunFolder, name: str, fit: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
    """A part of the run's ensemble. One that is missing or damaged is fitted, which always gives the same."""
    path = f"{ENSEMBLE}/{name}.safetensors"
    with suppress(OSError, UwcqlError):
        return run.read_tensors(path)[0]
    tensors = {key: tensor.contiguous().clone() for key, tensor in fit().items()}
    run.keep_if_possible(path, safetensors.torch.save(tensors))
    return tensors


def dynamics_of(run: RunFolder, rows: Sequence[Tensor], steps: int, seed: int) -> DynamicsModel:
    """The stored model, if it was fitted with these very arguments of `fit_dynamics`. Otherwise a new one."""
    digest = hashlib.sha256(f"{version('uwcql')} {cpu_precision()} {steps} {seed}".encode())
    for column in rows:
        digest.update(column.contiguous().numpy().data)
    with suppress(OSError, UwcqlError, KeyError, RuntimeError):  # a file that is missing or damaged is made anew
        tensors, metadata = run.read_tensors(DYNAMICS)
        if metadata.get("fitted_on") == digest.hexdigest():
            return DynamicsModel.from_tensors(tensors)
    model = fit_dynamics(*rows, steps=steps, seed=seed)
    tensors = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
    run.keep_if_possible(DYNAMICS, safetensors.torch.save(tensors, {"fitted_on": digest.hexdigest()}))
    return model
