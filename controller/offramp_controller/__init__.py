"""The controller: its core, its policies and its daemon."""
