"""Trains MaskablePPO to choose nodes, into ppo.zip. It needs: pip install sb3-contrib."""

import argparse

import torch
from sb3_contrib import MaskablePPO
from stable_baselines3.common.env_util import make_vec_env

from offramp_sim.envs import NodeChoiceEnv

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--scenario", default="reference")
parser.add_argument("--steps", type=int, default=200_000)
parser.add_argument("--seed", type=int, default=0)
flags = parser.parse_args()

torch.set_num_threads(1)
settings = {"scenario": flags.scenario, "reward": "expected"}
sites = make_vec_env(NodeChoiceEnv, n_envs=16, seed=flags.seed, env_kwargs=settings)
model = MaskablePPO(
    "MlpPolicy",
    sites,
    gamma=0.5,  # short, since a decision pays its expected cost at once
    n_steps=128,
    batch_size=256,
    n_epochs=5,
    learning_rate=lambda left: 3e-3 * left,
    seed=flags.seed,
    device="cpu",
)
model.learn(flags.steps).save("ppo.zip")
print("Wrote ppo.zip. Try: offramp compare --policy greedy --policy ppo:policy")
