"""A binary heap whose items can be moved or removed, which `heapq` does not offer."""

from mypy_extensions import i64, mypyc_attr


@mypyc_attr(acyclic=True)
class Item:
    """Items are ordered by `rank`, then `tie`, then `order`. Each is in at most one heap."""

    def __init__(self, value: int) -> None:
        self.value = value
        self.rank = 0.0
        self.tie = 0.0
        self.order: i64 = 0
        self.index: i64 = -1  # in its heap; negative while it is in none

    def before(self, other: "Item") -> bool:
        if self.rank != other.rank:
            return self.rank < other.rank
        return self.tie < other.tie if self.tie != other.tie else self.order < other.order


class Heap:
    """`items[0]` is the first."""

    def __init__(self) -> None:
        self.items: list[Item] = []

    def put(self, item: Item, rank: float) -> None:
        """Add an item, or move one that is here already."""
        item.rank = rank
        if item.index < 0:
            item.index = len(self.items)
            self.items.append(item)
        self._sift(item, item.index)

    def remove(self, item: Item) -> None:
        if item.index >= 0:
            last = self.items.pop()
            if last is not item:
                self._sift(last, item.index)
            item.index = -1

    def _sift(self, item: Item, index: i64) -> None:
        items = self.items
        size: i64 = len(items)
        while index > 0 and item.before(parent := items[(index - 1) >> 1]):
            items[index], parent.index = parent, index
            index = (index - 1) >> 1
        while (below := 2 * index + 1) < size:
            child = items[below]
            if below + 1 < size and items[below + 1].before(child):
                below += 1
                child = items[below]
            if not child.before(item):
                break
            items[index], child.index = child, index
            index = below
        items[index], item.index = item, index
