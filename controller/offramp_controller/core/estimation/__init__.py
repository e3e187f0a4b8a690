"""What the controller learns as it serves: run times, and the demand on each node."""
