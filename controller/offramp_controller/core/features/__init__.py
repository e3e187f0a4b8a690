"""What the learned policies see."""
