"""The steps of one decision: the mask, the costs, the check of a choice, and the scheduler."""
