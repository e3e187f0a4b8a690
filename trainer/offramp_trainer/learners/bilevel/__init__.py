"""The terminal level of the bi-level policy: DDPG, with the scheduler in the loop."""
