"""What the controller knows of each node."""
