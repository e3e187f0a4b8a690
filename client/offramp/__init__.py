"""What terminal and node programs import."""

from offramp.errors import OfframpError

__all__ = ["OfframpError"]
