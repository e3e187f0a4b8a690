"""The scenario format, its variations, and the site that it describes."""
