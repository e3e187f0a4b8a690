"""Who may call a controller or a node's agent, and how a caller proves it."""
