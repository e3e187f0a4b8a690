"""The agent that train.py left in the current folder, as the policy `ppo:policy`."""

from sb3_contrib import MaskablePPO

from offramp_sim.envs import NodeChoicePolicy

model = MaskablePPO.load("ppo.zip", device="cpu")


def act(observation, mask):
    return model.predict(observation, action_masks=mask, deterministic=True)[0]


policy = NodeChoicePolicy(act, nodes=model.action_space.n - 1)
