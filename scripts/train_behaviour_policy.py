"""Train the medium-level HalfCheetah policy from which the built-in dataset is collected.

    pip install stable-baselines3==2.9.2 "gymnasium[mujoco]"
    python scripts/train_behaviour_policy.py trainer/uwcql/trainer/data/halfcheetah_medium.npz

SAC is stopped early, as for D4RL's medium datasets: at about 40% of an expert's return.
"""

import sys

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import SAC

TARGET_RETURN = 4500.0
STEPS_BETWEEN_CHECKS = 5000


def main(out: str) -> None:
    torch.set_num_threads(1)
    env = gym.make("HalfCheetah-v5")
    agent = SAC("MlpPolicy", env, learning_rate=1e-3, learning_starts=5000, tau=0.01, seed=0, device="cpu")
    recent_return = -np.inf
    while recent_return < TARGET_RETURN:
        agent.learn(STEPS_BETWEEN_CHECKS, reset_num_timesteps=False)
        recent_return = np.mean([episode["r"] for episode in list(agent.ep_info_buffer or ())[-5:]])
        print(f"{agent.num_timesteps} steps: return {recent_return:.0f}", flush=True)

    actor = agent.actor
    layers = {"first": actor.latent_pi[0], "second": actor.latent_pi[2], "mean": actor.mu, "log_std": actor.log_std}
    arrays = {
        f"{name}_{part}": tensor.detach().numpy().T.astype(np.float16)
        for name, layer in layers.items()
        for part, tensor in layer.named_parameters()
    }
    np.savez_compressed(out, **arrays)


if __name__ == "__main__":
    main(sys.argv[1])
