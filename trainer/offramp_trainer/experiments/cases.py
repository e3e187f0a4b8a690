"""The suite's cases. They are fixed: a policy is changed to meet them, never the reverse."""

from pathlib import Path

from offramp.output import note
from offramp_sim.run import Run
from offramp_sim.scenario.model import Scenario, load_scenario
from offramp_sim.scenario.variations import changed, with_nodes
from offramp_sim.traces.trace import read_trace

# Public traces, by their path in the data folder, with the column of each field.
TRACES = {
    "azure-llm": (
        "azure-llm-2023/AzureLLMInferenceTrace_conv.csv",
        {"time": "TIMESTAMP", "size": "ContextTokens", "work": "GeneratedTokens"},
    ),
    "mooncake": (
        "mooncake/synthetic_trace.jsonl",
        {"time": "timestamp", "size": "input_length", "work": "output_length"},
    ),
    "raycloudsim": (
        "raycloudsim/25N50E-testset.csv",
        {"time": "GenerationTime", "size": "TaskSize", "cycles_per_byte": "CyclesPerBit"},
    ),
}
UPLINKS = [
    f"mahimahi-uplink/{name}.up"
    for name in ("ATT-LTE-driving-2016", "TMobile-UMTS-driving", "Verizon-LTE-short")
]
_UPLINK_BITS_PER_S = 100e6  # about the mean of `reference`'s own links


def _scenarios(duration_s: float) -> dict[str, Scenario]:
    """All but the last four vary `reference`."""
    base = changed(load_scenario("reference"), duration_s=duration_s)

    def at(rate_per_s: float, scenario: Scenario = base) -> Scenario:
        return changed(scenario, arrivals={"rate_per_s": rate_per_s})

    churn = [
        {"at_s": 0.2 * duration_s, "node": "node-3", "action": "fail"},
        {"at_s": 0.4 * duration_s, "node": "node-4", "action": "slow", "factor": 0.5},
        {"at_s": 0.6 * duration_s, "node": "node-3", "action": "recover"},
    ]
    late_joiner = base.nodes[7].model_copy(update={"joins_at_s": 0.3 * duration_s})
    late_reports = {"report_interval_s": 0.02, "report_lag_s": 0.01}
    large = changed(with_nodes(base, 64), eligibility=0.25, duration_s=duration_s / 8)
    return {
        "light": at(800),
        "moderate": at(1600),
        "reference": base,
        "overloaded": at(4200),
        "2-nodes": at(600, with_nodes(base, 2)),
        "16-nodes": at(5000, changed(with_nodes(base, 16), duration_s=duration_s / 2)),
        "64-nodes": at(20_000, large),
        "eligibility-0.2": changed(base, eligibility=0.2),
        "eligibility-1": changed(base, eligibility=1.0),
        **{
            discipline: changed(base, nodes={"discipline": discipline})
            for discipline in ("priority", "deadline", "fifo", "shares")
        },
        "no-cancelling": changed(base, nodes={"discipline": "fifo", "cancels_running": False}),
        "3-cores": changed(with_nodes(base, 3), nodes={"cores": 3}),
        "terminal-queues": changed(base, terminals={"cpu": "shares"}),
        "no-local": at(1500, changed(base, terminals={"cpu": "none"})),
        "bursty": changed(base, arrivals={"pattern": "bursty"}),
        "periodic": changed(base, arrivals={"pattern": "periodic"}),
        "lag-2ms": changed(base, control={"decision_lag_s": 0.002}),
        "heavy-tail": changed(base, tasks={"work_cycles": {"mean": 50e6, "sigma": 1.0}}),
        "work-error-0.3": changed(base, tasks={"work_error": 0.3}),
        "work-error-0.5": changed(base, tasks={"work_error": 0.5}),
        "late-reports": changed(base, tasks={"work_error": 0.3}, control=late_reports),
        "churn": changed(base, events=churn, nodes=[*base.nodes[:7], late_joiner]),
        "iot-busy": changed(load_scenario("iot-busy"), duration_s=80 * duration_s),
        "tiered": changed(load_scenario("tiered"), duration_s=12 * duration_s),
        "city": changed(load_scenario("city"), duration_s=duration_s),
        "pipeline": changed(load_scenario("pipeline"), duration_s=10 * duration_s),
    }


def suite_cases(duration_s: float, data: Path) -> dict[str, Run]:
    """`duration_s` is that of the `reference` case. The traces in `data` are fitted to it."""
    cases = {name: Run(scenario) for name, scenario in _scenarios(duration_s).items()}
    reference = cases["reference"].scenario
    in_file_order = changed(reference, trace={"ties": "file"})
    for name, (file, columns) in TRACES.items():
        if (data / file).is_file():
            trace = read_trace(data / file, in_file_order, columns, fit=True)
            cases[name] = Run(reference, trace=trace).shortened(int(4000 * duration_s))
        else:
            note(f"Leaving out the case {name}: there is no {data / file}")
    files = [(data / file).absolute() for file in UPLINKS]
    if missing := [file for file in files if not file.is_file()]:
        note(f"Leaving out the case measured-uplinks: there is no {missing[0]}")
    else:
        links = {"model": "measured", "files": files, "mean_bits_per_s": _UPLINK_BITS_PER_S}
        cases["measured-uplinks"] = Run(changed(reference, links=links))
    return cases
