"""The services that nodes offer, and their columns in the belief."""

from collections.abc import Container

_FORGET_UNOFFERED_S = 600.0


class Services(dict[str, int]):
    """Handles by name. Handle 0 is every service that is not listed."""

    def __init__(self) -> None:
        super().__init__()
        self._free: list[int] = []
        self._unoffered_since_s: dict[str, float] = {}

    def offer(self, name: str) -> None:
        self._unoffered_since_s.pop(name, None)
        if name not in self:
            self[name] = self._free.pop() if self._free else len(self) + 1

    def forget_unoffered(self, offered: Container[str], now_s: float) -> list[str]:
        """Free the handles of those long gone, but keep them through a node's restart."""
        since_s = self._unoffered_since_s
        old = [
            name
            for name in self
            if name not in offered and since_s.setdefault(name, now_s) + _FORGET_UNOFFERED_S < now_s
        ]
        for name in old:
            self._free.append(self.pop(name))
            del since_s[name]
        return old
