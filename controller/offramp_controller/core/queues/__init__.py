"""One queue of tasks, and how it moves through time. The simulator uses it for the truth too."""
