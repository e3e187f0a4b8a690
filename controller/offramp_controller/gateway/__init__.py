"""The HTTP gateway: a reverse proxy in front of the servers that have no agent."""
