"""TorchRL's side of training_speed.py. It runs in the peers' environment.

Usage: torchrl_cql.py DATASET_FILE STEPS WARM_UP MODE. The last line printed is transitions a second.
"""

import sys
import time

import h5py
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from tensordict.nn.functional_modules import _exclude_td_from_pytree
from torchrl.data import ReplayBuffer, TensorStorage
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import CQLLoss, SoftUpdate

MODES = ("eager", "compiled", "eager-bfloat16", "compiled-bfloat16")
BATCH_SIZE = 256


def read_transitions(dataset_file: str) -> TensorDict:
    with h5py.File(dataset_file) as file:

        def column(name: str, dtype: torch.dtype = torch.float32) -> torch.Tensor:
            return torch.as_tensor(file[name][()], dtype=dtype).reshape(len(file[name]), -1)

        terminated = column("terminals", torch.bool)
        columns = {
            "observation": column("observations"),
            "action": column("actions"),
            ("next", "observation"): column("next_observations"),
            ("next", "reward"): column("rewards"),
            ("next", "terminated"): terminated,
            ("next", "done"): terminated | column("timeouts", torch.bool),
        }
    return TensorDict(columns, batch_size=len(terminated))


def build_loss(observation_size: int, action_size: int) -> CQLLoss:
    def network(inputs: int, outputs: int) -> MLP:
        return MLP(inputs, outputs, num_cells=[256, 256], activation_class=torch.nn.ReLU)

    gaussian = torch.nn.Sequential(network(observation_size, 2 * action_size), NormalParamExtractor(scale_lb=0.1))
    actor = ProbabilisticActor(
        TensorDictModule(gaussian, in_keys=["observation"], out_keys=["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=TanhNormal,
    )
    critic = ValueOperator(network(observation_size + action_size, 1), in_keys=["observation", "action"])
    # Its defaults: twin critics, 3 x 10 sampled actions, no Lagrange step and no max-Q backup.
    loss = CQLLoss(actor, critic, loss_function="l2", target_entropy=-action_size, deactivate_vmap=True)
    loss.make_value_estimator(gamma=0.99)
    return loss


def main(dataset_file: str, steps: int, warm_up: int, mode: str) -> None:
    torch.distributions.Distribution.set_default_validate_args(False)
    # deactivate_vmap edits torch's pytree registry on each call, so torch.compile would recompile on each step.
    # Making that edit once, here, prevents it.
    _exclude_td_from_pytree().set()
    transitions = read_transitions(dataset_file)
    buffer = ReplayBuffer(storage=TensorStorage(transitions), batch_size=BATCH_SIZE)
    cql = build_loss(transitions["observation"].shape[1], transitions["action"].shape[1])
    targets = SoftUpdate(cql, tau=0.005)
    optimizer = torch.optim.Adam(cql.parameters(), lr=3e-4, fused=True)
    bfloat16 = mode.endswith("bfloat16")

    def update(batch: TensorDict) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            losses = cql(batch)
        # Each loss reaches only its own parameters, so one backward pass serves them all.
        total = losses["loss_qvalue"] + losses["loss_cql"] + losses["loss_actor"] + losses["loss_alpha"]
        total.backward()
        optimizer.step()
        optimizer.zero_grad()
        targets.step()
        return total.detach()

    step = torch.compile(update) if mode.startswith("compiled") else update
    for _ in range(warm_up):
        step(buffer.sample())
    start = time.perf_counter()
    for _ in range(steps):
        loss = step(buffer.sample())
    seconds = time.perf_counter() - start
    if not loss.isfinite():
        sys.exit("the loss is not finite, so this timing is void")
    print(BATCH_SIZE * steps / seconds)


if __name__ == "__main__":
    if len(sys.argv) != 5 or sys.argv[4] not in MODES or min(map(int, sys.argv[2:4])) < 1:
        sys.exit(f"usage: torchrl_cql.py DATASET_FILE STEPS WARM_UP {'|'.join(MODES)} (STEPS and WARM_UP from 1)")
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
