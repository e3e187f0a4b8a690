"""What a daemon keeps in `state_dir`, to outlast a restart."""
