"""RoSCo and the learners that its paper compares it with, as switches on one DQN."""
