"""A run's dynamics model, which is fitted once and then read from its folder."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.metadata import version

import safetensors.torch
from torch import Tensor

from uwcql.protos.errors import UwcqlError
from uwcql.trainer.dynamics.ensemble import LINEAR, member_name
from uwcql.trainer.dynamics.fitting import fit_dynamics
from uwcql.trainer.dynamics.head_start import HeadStart
from uwcql.trainer.dynamics.linear import Linear
from uwcql.trainer.dynamics.model import DynamicsModel
from uwcql.trainer.hardware.cpu import cpu_precision
from uwcql.trainer.runs.folder import DYNAMICS, ENSEMBLE, RunFolder
from uwcql.trainer.runs.kept_data import KeptData


def kept_part(run: RunFolder, name: str, fit: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
    """A part of the run's ensemble. One that is missing or damaged is fitted, which always gives the same."""
    path = _part_path(name)
    with suppress(OSError, UwcqlError):
        return run.read_tensors(path)[0]
    tensors = {key: tensor.contiguous().clone() for key, tensor in fit().items()}
    run.keep_if_possible(path, safetensors.torch.save(tensors))
    return tensors


def head_start(run: RunFolder, data: KeptData) -> HeadStart | None:
    """None if the run has fitted no ensemble, or not yet."""
    try:
        linear, member = (run.read_tensors(_part_path(name))[0] for name in (LINEAR, member_name("judge", 0)))
    except OSError, UwcqlError:
        return None
    return HeadStart.of(Linear(**linear), member, data.observations, data.actions, data.pasts)


def dynamics_of(
    run: RunFolder, rows: Sequence[Tensor], steps: int, seed: int, start: HeadStart | None = None
) -> DynamicsModel:
    """The stored model, if it was fitted with these very arguments of `fit_dynamics`. Otherwise a new one."""
    digest = hashlib.sha256(f"{version('uwcql')} {cpu_precision()} {steps} {seed}".encode())
    for column in (*rows, *(start.member.values() if start else ())):
        digest.update(column.contiguous().numpy().data)
    with suppress(OSError, UwcqlError, KeyError, RuntimeError):  # a file that is missing or damaged is made anew
        tensors, metadata = run.read_tensors(DYNAMICS)
        if metadata.get("fitted_on") == digest.hexdigest():
            return DynamicsModel.from_tensors(tensors)
    model = fit_dynamics(*rows, steps=steps, seed=seed, start=start)
    tensors = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
    run.keep_if_possible(DYNAMICS, safetensors.torch.save(tensors, {"fitted_on": digest.hexdigest()}))
    return model


def _part_path(name: str) -> str:
    return f"{ENSEMBLE}/{name}.safetensors"
