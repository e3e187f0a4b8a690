"""Ranges of seeds that never overlap, so that no policy is evaluated on a run it trained on."""

USER_SEEDS = range(0, 2**32)  # what --seed takes, and what every published figure uses
TUNING_SEEDS = range(2**32, 2**32 + 1000)
VALIDATION_SEEDS = range(2**33, 2**33 + 1000)
TRAINING_SEEDS = range(2**34, 2**62)
