"""How a new configuration differs from the one in force, and what of it needs a restart."""

from collections.abc import Iterator, Sequence

from offramp_controller import toml_files
from offramp_controller.service.config import Config, ConfiguredNode
from offramp_controller.service.loading import Loaded

_READ_AT_START = {
    *("listen", "metrics", "gateway", "insecure"),
    *("clock", "seed", "decision_log", "outcome_log", "state_dir"),
}
# Their files can be replaced, but a port cannot begin or cease to need them.
_GUARD_KEYS = {"tls_cert", "tls_key", "access_file"}
_NOT_A_REPLAYS = {"policy", "provider", *_GUARD_KEYS}  # a replay sets the rest itself
_NAMES_SHOWN = 8


def _differing(old: Config, new: Config) -> list[str]:
    before, after = old.model_dump(), new.model_dump()
    for values, config in ((before, old), (after, new)):
        values["nodes"] = [node.given() for node in config.nodes]
    return [key for key in after if after[key] != before[key]]


def restart_keys(old: Config, new: Config) -> list[str]:
    def needs_restart(key: str) -> bool:
        if key in _GUARD_KEYS:
            return None in (getattr(old, key), getattr(new, key))
        return key in _READ_AT_START or (old.clock == "replay" and key not in _NOT_A_REPLAYS)

    return list(filter(needs_restart, _differing(old, new)))


def without_changes_to(keys: Sequence[str], old: Config, new: Config) -> Config:
    kept = {key: getattr(old, key) for key in keys}
    return toml_files.validate(Config, new.model_dump(exclude_unset=True) | kept, "reload")


def _edits(old: ConfiguredNode, new: ConfiguredNode) -> str:
    before, after = old.given(), new.given()
    return ", ".join(key for key in before | after if before.get(key) != after.get(key))


def _node_changes(old: Loaded, new: Loaded) -> Iterator[str]:
    before, after = ({node.name: node for node in each.config.nodes} for each in (old, new))
    kept = [name for name in after if name in before]
    by_kind = {
        "added": [repr(name) for name in after if name not in before],
        "removed": [repr(name) for name in before if name not in after],
        "changed": [f"{n!r} ({edits})" for n in kept if (edits := _edits(before[n], after[n]))],
        "with new credentials": [repr(n) for n in kept if old.headers.get(n) != new.headers.get(n)],
    }
    for kind, names in by_kind.items():
        more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
        if names:
            yield f"nodes {kind}: {', '.join(names[:_NAMES_SHOWN])}{more}"


def describe_changes(old: Loaded, new: Loaded) -> list[str]:
    """No value is quoted, since an address may hold a secret."""
    keys = [key for key in _differing(old.config, new.config) if key != "nodes"]
    lines = [f"keys changed: {', '.join(keys)}"] if keys else []
    if new.credentials.authority != old.credentials.authority:
        lines.append("the authority in tls_ca is new")
    return [*_node_changes(old, new), *lines]
