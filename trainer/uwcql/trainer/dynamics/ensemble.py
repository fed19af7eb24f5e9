"""Fitting the dynamics ensemble, part by part, on whichever threads are free.

One half of it teaches a policy, and the other judges. A model flatters a policy that has learned its mistakes.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from uwcql.protos.policy_pb2 import ModelCard
from uwcql.trainer.dynamics.formula_reward import formula_reward
from uwcql.trainer.dynamics.linear import Linear, fit_linear
from uwcql.trainer.dynamics.logged import Logged
from uwcql.trainer.dynamics.members import fit_member, member_data
from uwcql.trainer.dynamics.outcomes import Endings, Rewards
from uwcql.trainer.dynamics.world import World
from uwcql.trainer.hardware.cpu import using_threads

Role = Literal["teacher", "judge"]
Tensors = dict[str, Tensor]
# Gives the part of this name: one that it has stored, or else what the function makes.
Keep = Callable[[str, Callable[[], Tensors]], Tensors]

LINEAR, MEMBERS_A_ROLE = "linear", 2
# The networks of rewards and endings are small, and get these shares of a member's updates.
REWARD_SHARE, ENDING_SHARE = 0.35, 0.2


def member_name(role: Role, index: int) -> str:
    return f"{role}-{index}"


class Stopped(Exception):
    """A fit was asked to stop."""


class Ensemble:
    """A context in which `threads - 1` threads fit the parts of these `roles`, in order.

    Each part has its own seed and one thread, so none depends on who fits it, or when.
    """

    def __init__(
        self,
        logged: Logged,
        card: ModelCard,
        roles: Sequence[Role],
        *,
        steps: int,
        seed: int,
        threads: int,
        looks_back: bool,
        keep: Keep = lambda _, make: make(),
        stop: threading.Event | None = None,
    ) -> None:
        """`looks_back` says whether past steps help to predict the data."""
        self._logged, self._keep, self._stops = logged, keep, [threading.Event(), *filter(None, [stop])]
        self._action_ranges = torch.tensor(card.action_high[:]) - torch.tensor(card.action_low[:])
        with using_threads(1):
            linear = self._linear = Linear(**keep(LINEAR, lambda: fit_linear(logged, looks_back)._asdict()))
            data = self._data = member_data(logged, linear)
            self._formula = formula_reward(card.reward_formula, card, logged)
            rewards, endings = Rewards(logged), Endings(logged)
        fits: dict[str, Callable[[int, Callable[[], None]], nn.Module]] = {}
        for role in roles:
            fits |= {
                member_name(role, n): partial(fit_member, logged, linear, data, steps) for n in range(MEMBERS_A_ROLE)
            }
            fits[f"{role}-rewards"] = partial(rewards.fit, 0 if self._formula else round(REWARD_SHARE * steps))
            fits[f"{role}-endings"] = partial(endings.fit, round(ENDING_SHARE * steps))
        self._jobs = {name: partial(self._fit, name, fit, seed) for name, fit in fits.items()}
        self._pool = ThreadPoolExecutor(threads - 1, "uwcql-dynamics") if threads > 1 else None
        self._futures: dict[str, Future[Tensors]] = (
            {name: self._pool.submit(job) for name, job in self._jobs.items()} if self._pool else {}
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stops[0].set()
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def is_busy(self) -> bool:
        return not all(future.done() for future in self._futures.values())

    def world(self, role: Role) -> World:
        """Waits for the role's parts, and fits those that nobody has begun. Raises `Stopped` if `stop` is set first."""
        names, parts = [name for name in self._jobs if name.startswith(role)], {}
        with using_threads(1):
            for name in names:
                if name not in self._futures or self._futures[name].cancel():
                    parts[name] = self._jobs[name]()
            *members, rewards, endings = (parts.get(name) or self._futures[name].result() for name in names)
            return World(
                self._logged, self._linear, self._data, members, rewards, endings, self._formula, self._action_ranges
            )

    def _fit(self, name: str, fit: Callable[[int, Callable[[], None]], nn.Module], seed: int) -> Tensors:
        torch.set_num_threads(1)
        own_seed = int(np.random.SeedSequence([seed, *name.encode()]).generate_state(1)[0])
        return self._keep(name, lambda: dict(fit(own_seed, self._check_not_stopped).state_dict()))

    def _check_not_stopped(self) -> None:
        if any(stop.is_set() for stop in self._stops):
            raise Stopped
