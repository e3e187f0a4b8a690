"""Requests' paths as the names of services."""

from collections.abc import Mapping

NAME_LENGTH = 128
ROOT = "/"

_PATH = r"^\s*(?:[A-Z]+ )?(?:\w+://[^/\s]*)?(/[^?#;\s]*)"  # alone, in a URL, or in a request line
_FROM_AN_ID = r"(/(\d+|[[:xdigit:]-]{16,})([/.].*)?|/+)$"  # or from a closing slash


def path_in(text: str) -> str:
    """In SQL: the path, up to any query, number or long ID. Other text stays as it is."""
    path = f"regexp_replace(nullif(regexp_extract({text}, '{_PATH}', 1), ''), '{_FROM_AN_ID}', '')"
    return f"left(CASE {path} WHEN '' THEN '/' ELSE coalesce({path}, {text}) END, {NAME_LENGTH})"


def covering(path: str, indices: Mapping[str, int]) -> int | None:
    """The index of the longest of some paths that covers this one, as the gateway's routes do."""
    while path and path not in indices:
        path = path.rpartition("/")[0]
    return indices.get(path or ROOT)
