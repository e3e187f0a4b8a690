"""The masked dueling double DQN."""
