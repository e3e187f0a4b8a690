"""Sends the same requests to the same kind of servers through Offramp and through HAProxy.

    python benchmarks/versus_haproxy.py [CASE ...] [--seed N] [--out FILE] [--side SIDE]

`terminal` and `gateway` stand for all the cases of either way into Offramp.
It exits with 1 if a case misses its target.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import sys
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path
from typing import Any

from versus import through_haproxy, through_offramp
from versus.gateway import results as gateway
from versus.gateway.cases import CASES as GATEWAY_CASES
from versus.targets import CASES, Arms, Case, Verdict
from versus.workload import MOST_LAG, requests_of, send_lag_s, summary

from offramp.errors import OfframpError
from offramp.files import write_atomically
from offramp.output import note
from offramp_controller.policies import load_policy
from offramp_controller.service.config import Config
from offramp_sim.engine.simulation import simulate

CLOSE_PREDICTION, PREDICTED_CASES = 0.05, 6
GROUPS = {"terminal": list(CASES), "gateway": list(GATEWAY_CASES)}


def measure(case: Case, seed: int, other_process: Executor) -> dict[str, Any]:
    run, policies = case.run(seed), [Config().policy, *case.rules]
    requests = requests_of(run)
    proxied = other_process.submit(through_haproxy.measure, run, requests)
    ours = [asyncio.run(through_offramp.measure(run, requests, policy)) for policy in policies]
    theirs = sorted(proxied.result(), key=lambda arm: arm.loss)
    verdict = case.judge(Arms(ours[0], ours[1:], theirs[0]))
    if (lag_s := max(map(send_lag_s, ours + theirs))) > MOST_LAG * requests[0].deadline_s:
        verdict = Verdict(False, f"this host was too busy, and sent requests {lag_s:.2f} s late")
    return {
        "case": case.name,
        "requests": len(requests),
        "target": case.target,
        **verdict._asdict(),
        "load_average": os.getloadavg()[0],
        "offramp": [
            summary(arm) | {"simulated_loss": simulate(run, load_policy(arm.name).policy).drop_rate}
            for arm in ours
        ],
        "haproxy": [summary(arm) for arm in theirs],
    }


def print_results(results: list[dict[str, Any]]) -> None:
    print("| Case | Offramp | Simulated | HAProxy | Its best setting | Target | Verdict |")
    print("|---|---|---|---|---|---|---|")
    for result in results:
        (ours, *rules), best = result["offramp"], result["haproxy"][0]
        verdict = ("holds" if result["holds"] else "MISSED", result["measured"])
        print(
            f"| `{result['case']}` | {ours['loss']:.3f} | {ours['simulated_loss']:.3f} "
            f"| {best['loss']:.3f} | {best['name']} | {result['target']} "
            f"| {': '.join(filter(None, verdict))} |"
        )
        for rule in rules:
            losses = f"{rule['loss']:.3f} | {rule['simulated_loss']:.3f}"
            print(f"| with `{rule['name']}` | {losses} | | | | |")


def prediction_errors(results: list[dict[str, Any]]) -> list[float]:
    """The simulator's, for the default policy, in the cases that declare nothing."""
    arms = [result["offramp"][0] for result in results if CASES[result["case"]].declares_nothing]
    return [abs(arm["loss"] - arm["simulated_loss"]) for arm in arms]


def terminal_cases(names: list[str], seed: int, out: Path) -> int:
    results: list[dict[str, Any]] = []
    # HAProxy's many callers and servers get a process of their own, so as not to delay Offramp's.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other_process:
        version = other_process.submit(through_haproxy.version).result()
        about = {"version": 1, "seed": seed, "haproxy": version, "cores": os.cpu_count()}
        for name in names:
            note(f"Measuring {name}")
            results.append(measure(CASES[name], seed, other_process))
            write_atomically(out, json.dumps(about | {"cases": results}, indent=2) + "\n")
    print_results(results)
    errors = prediction_errors(results)
    close = sum(error <= CLOSE_PREDICTION for error in errors)
    cases = f"{close} of the {len(errors)} cases that declare nothing"
    print(f"\nThe simulator is within {CLOSE_PREDICTION} in {cases}.")
    arms = [arm for result in results for arm in (*result["offramp"], *result["haproxy"])]
    lag_ms = 1e3 * max(arm["p99_send_lag_s"] for arm in arms)
    print(f"In every arm, 99% of requests were sent within {lag_ms:.0f} ms of their time.")
    predicts = close >= PREDICTED_CASES or len(results) < len(CASES)
    return int(not (predicts and all(result["holds"] for result in results)))


def gateway_cases(names: list[str], options: argparse.Namespace) -> int:
    sides = [options.side] if options.side else list(gateway.SIDES)
    out = options.out.with_stem(f"{options.out.stem}-gateway")
    results = gateway.measure(names, sides, options.seed, options.duration, out)
    gateway.print_tables(results)
    if len(results) == len(GATEWAY_CASES):
        # Only now, since the processes that send the requests import this module too.
        from versus.gateway import plot

        plot.draw(results, out.with_suffix(".png"))
    return int(any(result["holds"] is False for result in results.values()))


def main() -> int:
    known = [*GROUPS, *CASES, *GATEWAY_CASES]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(known)}")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("results/versus.json"))
    parser.add_argument("--side", choices=gateway.SIDES, help="gateway cases: measure only this")
    parser.add_argument("--duration", type=int, help="gateway cases: their seconds, for a trial")
    options = parser.parse_args()
    if unknown := [name for name in options.cases if name not in known]:
        parser.error(f"unknown case {unknown[0]!r}; choose from {', '.join(known)}")
    if options.duration is not None and options.duration < 1:
        parser.error("--duration: expected at least 1")
    only_gateway = options.side or options.duration
    asked = options.cases or (["gateway"] if only_gateway else list(GROUPS))
    names = list(dict.fromkeys(name for each in asked for name in GROUPS.get(each, [each])))
    missed = 0
    if through_terminal := [name for name in names if name in CASES]:
        if only_gateway:
            parser.error(f"--side and --duration do not apply to {through_terminal[0]!r}")
        missed |= terminal_cases(through_terminal, options.seed, options.out)
    if through_gateway := [name for name in names if name in GATEWAY_CASES]:
        missed |= gateway_cases(through_gateway, options)
    return missed


if __name__ == "__main__":
    try:
        sys.exit(main())
    except OfframpError as error:
        sys.exit(str(error))
