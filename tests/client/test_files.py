"""Scenario and configuration files, and atomic writing."""

import pytest

from offramp.errors import OfframpError
from offramp.files import write_atomically
from offramp_controller.service.config import load_config
from offramp_sim.scenario.model import BUILT_IN, load_scenario

REFERENCE = BUILT_IN["reference"].read_text()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 1", "", "start the file with `version = 1`"),
        ("version = 1", "version = 2", "needs a newer Offramp"),
        ("slot_s = 0.1", "slot_s = 0.1s", r"not valid TOML.*line \d"),
        (
            "rate_per_s = 2500",
            "rate_per_s = -1",
            "arrivals.rate_per_s: .* greater than 0, found -1",
        ),
        ("rate_per_s = 2500", "rate_per_s = nan", "arrivals.rate_per_s"),
        ("queue_limit_s", "queue_limit", r"nodes\[0\].queue_limit: .*did you mean 'queue_limit_s'"),
        ('"preemptive"', '"lifo"', r"nodes\[0\].discipline: .*'fifo'.*found 'lifo'"),
        ('["service-2"]', '["service-9"]', r"nodes\[2\].services: unknown service 'service-9'"),
        ("low = 15e6", "low = 95e6", "tasks.work_cycles: low .* is above high"),
        ("low = 0.020", "low = 0", "tasks.deadline_s: must be above 0"),
        ("kappa = 1e-26", "kappa = 1\nenergy_j_per_cycle = 1", "only one of kappa and"),
    ],
)
def test_a_wrong_scenario_names_the_file_the_key_and_the_cause(tmp_path, old, new, message):
    path = tmp_path / "site.toml"
    path.write_text(REFERENCE.replace(old, new, 1))
    with pytest.raises(OfframpError, match=f"(?s)site.toml: .*{message}"):
        load_scenario(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_scenario_saved_on_windows_loads(tmp_path, encoding):
    path = tmp_path / "site.toml"
    path.write_bytes(REFERENCE.replace("\n", "\r\n").encode(encoding))
    assert load_scenario(path) == load_scenario("reference")


def test_a_configuration_lists_nodes(tmp_path):
    path = tmp_path / "offramp.toml"
    node = '[[nodes]]\nname = "a"\nservices = ["blur"]\nservice_speeds_hz = { blur = 2e9 }\n'
    path.write_text(f'version = 1\npolicy = "greedy"\n{node}')
    config = load_config(path)
    assert (config.policy, config.nodes[0].spec().services[0].speed_hz) == ("greedy", 2e9)
    path.write_text(f"version = 1\n{node}{node}")
    with pytest.raises(OfframpError, match="'a' is used twice"):
        load_config(path)


def test_a_failed_write_loses_nothing_and_leaves_nothing(tmp_path, monkeypatch):
    def disk_full(_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "kept"
    write_atomically(path, "old")
    monkeypatch.setattr("os.fsync", disk_full)
    with pytest.raises(OfframpError, match="No space left"):
        write_atomically(path, "new")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
