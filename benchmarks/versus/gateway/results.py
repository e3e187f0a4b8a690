"""Measures the gateway's cases into a file, beside the arms already there, and judges them."""

import functools
import hashlib
import json
import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from offramp.errors import OfframpError
from offramp.files import write_atomically
from offramp.output import note
from versus import through_haproxy
from versus.gateway import arms, proxies
from versus.gateway.cases import CASES, CLASSES, NGINX, OFFRAMP, PLAIN
from versus.workload import MOST_LAG, requests_of

Result = dict[str, Any]  # of one case

# How each side's arms are planned, and the cases that run at once without delaying each other.
SIDES = {"baselines": (arms.baseline_plans, 2), "offramp": (arms.offramp_plans, 3)}
_TITLES = {OFFRAMP: "Offramp", PLAIN: "HAProxy", CLASSES: "With classes", NGINX: "nginx"}


def _plan(side: str, seed: int, duration_s: float | None, name: str) -> list[arms.Plan]:
    run = CASES[name].run(seed, duration_s)
    return SIDES[side][0](CASES[name], run, requests_of(run))


def _measure(seed: int, duration_s: float | None, name: str, plans: list[arms.Plan]) -> Result:
    return arms.measure(CASES[name].run(seed, duration_s), plans)


def _blank(name: str, seed: int, duration_s: float | None) -> Result:
    """Arms measured apart belong together only if all of this is the same."""
    run = CASES[name].run(seed, duration_s)
    requests = requests_of(run)
    servers = [(n.name, n.speed_hz) for n in run.scenario.each_node]
    events = [(e.at_s, e.node, e.action, e.factor) for e in run.scenario.events]
    digest = hashlib.sha256(repr((requests, servers, events)).encode()).hexdigest()[:16]
    shortest_s = min(request.deadline_s for request in requests)
    return {
        "seed": seed,
        "requests": len(requests),
        "digest": digest,
        "least_deadline_s": shortest_s,
    }


def _read(path: Path) -> dict[str, Any]:
    try:
        return {"cases": {}} | json.loads(path.read_text()) if path.exists() else {"cases": {}}
    except (ValueError, TypeError):
        raise OfframpError(f"{path}: expected earlier results; remove it, or give --out") from None


def measure(
    names: Sequence[str], sides: Sequence[str], seed: int, duration_s: float | None, out: Path
) -> dict[str, Result]:
    stored = _read(out) | {"version": 1, "cores": os.cpu_count()}
    if "baselines" in sides:
        stored |= {"haproxy": through_haproxy.version(), "nginx": proxies.nginx_version()}
    cases = stored["cases"]
    for name in names:
        if cases.get(name, {}).get("digest") != (blank := _blank(name, seed, duration_s))["digest"]:
            cases[name] = blank
    for side in sides:
        note(f"Measuring {side}: {', '.join(names)}")
        with ProcessPoolExecutor(SIDES[side][1], multiprocessing.get_context("spawn")) as pool:
            # Planning keeps a core busy, so all of it comes before any arm is timed.
            plans = list(pool.map(functools.partial(_plan, side, seed, duration_s), names))
            measured = pool.map(functools.partial(_measure, seed, duration_s), names, plans)
            for name, figures in zip(names, measured, strict=True):
                cases[name] |= figures
                cases[name] |= judge(name, cases[name])
                write_atomically(out, json.dumps(stored, indent=2) + "\n")
    return {name: cases[name] for name in names}


def judge(name: str, result: Result) -> Result:
    """`holds` is None until both sides have been measured."""
    kinds = [kind for kind in _TITLES if kind in result]
    lag_s = max(arm["p99_send_lag_s"] for kind in kinds for arm in result[kind])
    losses = {kind: result[kind][0]["loss"] for kind in kinds}
    limits = CASES[name].limits(losses) if PLAIN in losses else {}
    if lag_s > MOST_LAG * result["least_deadline_s"]:
        holds, verdict = False, f"VOID: this host sent requests {1e3 * lag_s:.0f} ms late"
    elif OFFRAMP in losses and limits:
        missed = [target for target, most in limits.items() if losses[OFFRAMP] > most]
        holds, verdict = not missed, f"MISSED: {'; '.join(missed)}" if missed else "holds"
    else:
        holds, verdict = None, "one side is not measured"
    return {"limits": limits, "holds": holds, "verdict": verdict}


def _row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |")


def _loss(arm: dict[str, Any] | None, total: str = "loss", parts: str = "by_service") -> str:
    if arm is None:
        return ""
    by_service = ", ".join(f"{loss:.3f}" for loss in arm[parts].values())
    return f"{arm[total]:.3f}" + (f" ({by_service})" if len(arm[parts]) > 1 else "")


def print_tables(results: dict[str, Result]) -> None:
    ours, *others = _TITLES.values()
    _row("Case", ours, "Simulated", *others, "Offramp's limit", "Verdict")
    print("|---" * 8 + "|")
    for name, result in results.items():
        offramp, *rest = (result.get(kind, [None])[0] for kind in _TITLES)
        simulated = _loss(offramp, "simulated_loss", "simulated_by_service")
        limit = f"{min(result['limits'].values()):.3f}" if result["limits"] else ""
        _row(f"`{name}`", _loss(offramp), simulated, *map(_loss, rest), limit, result["verdict"])
    print("\nIn brackets are the losses of small and of large requests. The best settings were:\n")
    _row("Case", *others)
    print("|---" * 4 + "|")
    for name, result in results.items():
        _row(f"`{name}`", *(result.get(k, [{"name": ""}])[0]["name"] for k in list(_TITLES)[1:]))
