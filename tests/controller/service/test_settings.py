"""Units, unknown keys, and flags over variables over files."""

import pytest

from in_process import call, result
from offramp import units
from offramp.errors import OfframpError, UsageError
from offramp.node import command
from offramp_controller.service.config import load_config
from offramp_controller.service.layers import layered
from offramp_sim.scenario.model import BUILT_IN, load_scenario


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("window_s", "9ms", 0.009),
        ("window_s", " 1.5 min ", 90),
        ("window_s", "250 µs", 250e-6),
        ("window_s", "1e-3", 0.001),
        ("speed_hz", "1.5 GHz", 1.5e9),
        ("speed_hz", "800mhz", 8e8),
        ("size_bytes", "200 kB", 200_000),
        ("size_bytes", "1MiB", 2**20),
        ("size_bytes", "1.6 Mbit", 200_000),
        ("work_cycles", "50 Mcycles", 5e7),
        ("uplink_bits_per_s", "100 Mbps", 1e8),
        ("uplink_bits_per_s", "1 MB/s", 8e6),
        ("rate_per_s", "120/min", 2),
        ("cycles_per_byte", "50 cycles/bit", 400),
        ("battery_j", "5 Wh", 18_000),
        ("energy_j_per_cycle", "2 nJ/cycle", 2e-9),
        ("transmit_power_w", "200 mW", 0.2),
    ],
)
def test_a_quantity_is_exactly_its_plain_number(key, text, expected):
    assert units.quantity(text, units.dimension_of(key)) == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('window_s = "2 GHz"', "window_s: expected a time, such as 20 ms, not a speed, found '2 G"),
        ('window_s = "ms"', "window_s: expected a time"),
        ('window_s = "1,5 s"', "window_s: expected a time"),
        ('window_s = "-1ms"', "window_s: .*greater than or equal to 0"),
        ('temperature_bytes = "1 Mb"', "B for bytes or bit for bits"),
        ('default_uplink_bits_per_s = "1 Mb/s"', "B for bytes or bit for bits"),
        ('seed = "1 s"', "seed: .*integer"),
        ("window = 1", "window: unknown key; did you mean 'window_s'"),
        ("[[nodes]]\nname = 'a'\nservics = []", r"nodes\[0\].servics: .*did you mean 'services'"),
        ('policy = "recorded"', "only simulate and compare"),
    ],
)
def test_a_wrong_value_names_its_key_and_the_cause(tmp_path, line, message):
    (tmp_path / "offramp.toml").write_text(f"version = 1\n{line}\n")
    with pytest.raises(OfframpError, match=message):
        load_config(tmp_path / "offramp.toml")


@pytest.mark.parametrize(
    ("key", "value", "valid"),
    [
        ("address", "::1:50051", False),
        ("address", "2001:db8::5", False),
        ("address", "fe80::1%eth0:7000", False),
        ("address", "http://2001:db8::5:8000/{service}", False),
        ("probe", "grpc://::1:7000", False),
        ("address", "[::1]:7000", True),
        ("address", "http://[2001:db8::5]/a::b", True),
        ("address", "10.0.0.1:7000", True),
        ("address", "dns:///rack:7000", True),
        ("address", "rack", True),
    ],
)
def test_an_ipv6_address_needs_brackets(tmp_path, key, value, valid):
    path = tmp_path / "offramp.toml"
    path.write_text(f"version = 1\n[[nodes]]\nname = 'a'\nservices = ['s']\n{key} = '{value}'")
    code, _, error = call(f"check {path}")
    refused = f"nodes[0].{key}: an IPv6 address needs brackets" in error
    assert (code, refused) == ((0, False) if valid else (1, True))


def test_an_agent_cannot_advertise_an_ipv6_address_without_brackets():
    with pytest.raises(UsageError, match="advertise: an IPv6 address needs brackets"):
        command.Node(advertise="2001:db8::5:7000")


def test_the_authority_is_found_beside_the_file_and_checked(tmp_path):
    (tmp_path / "offramp.toml").write_text('version = 1\ntls_ca = "ca.crt"')
    (tmp_path / "ca.crt").write_text("no certificate")
    code, _, error = call(f"check {tmp_path / 'offramp.toml'}")
    assert (code, f"{tmp_path / 'ca.crt'}: expected a certificate" in error) == (1, True)


def test_a_scenario_with_units_equals_one_without(tmp_path):
    text = BUILT_IN["reference"].read_text()
    for plain, spelt in {"0.020": "20ms", "200_000": "200 kB", "11e9": "11 GHz"}.items():
        assert f"= {plain}" in text
        text = text.replace(f"= {plain}", f'= "{spelt}"')
    (tmp_path / "units.toml").write_text(text)
    assert load_scenario(tmp_path / "units.toml") == load_scenario("reference")


def test_the_daemon_takes_flags_over_variables_over_its_file(tmp_path, monkeypatch, capsys):
    path = tmp_path / "offramp.toml"
    path.write_text('version = 1\npolicy = "local"\nwindow_s = 1\ngrace_s = "1 min"\nseed = 7\n')
    variables = {"POLICY": "greedy", "WINDOW_S": "5ms", "SEED": "", "WEIGHTS": "{ drop = 2 }"}
    for name, value in (variables | {"NODES": "8", "PORT": "1", "LISTN": "x"}).items():
        monkeypatch.setenv(f"OFFRAMP_{name}", value)
    config = layered(None, path, {"policy": "random", "window_s": None})
    assert (config.policy, config.window_s, config.grace_s, config.seed) == ("random", 0.005, 60, 7)
    assert config.weights.drop == 2
    warning = "OFFRAMP_LISTN is not a setting; did you mean OFFRAMP_LISTEN?\n"
    assert capsys.readouterr().err == warning
    monkeypatch.setenv("OFFRAMP_METRICS", "nowhere")
    with pytest.raises(UsageError, match="OFFRAMP_METRICS: metrics: expected HOST:PORT"):
        layered(None, path, {})
    monkeypatch.setenv("OFFRAMP_CONFIG", str(tmp_path / "absent.toml"))
    assert "absent.toml" in call("serve")[2]


def test_simulate_takes_units_and_variables(monkeypatch):
    plain = result("simulate --policy greedy --duration 0.05 --rate 1000 --lag 0.002")
    for name, value in {"POLICY": "greedy", "RATE": "60000/min", "DURATION": "1 h"}.items():
        monkeypatch.setenv(f"OFFRAMP_{name}", value)
    assert result("simulate --duration 50ms --lag '2 ms'") == plain
    monkeypatch.setenv("OFFRAMP_LAG", "2 kB")
    code, _, error = call("simulate")
    assert (code, "OFFRAMP_LAG" in error, "not a size" in error) == (2, True, True)


def test_a_node_takes_flags_over_variables_over_its_object(monkeypatch):
    started = []

    class Agent:
        def __init__(self, node, imported_from):
            self.run_until_signalled = lambda: started.append(node)

    monkeypatch.setattr(command, "Agent", Agent)
    monkeypatch.setattr(command, "import_object", lambda _: command.Node(cores=3, name="own"))
    for name, value in {"CORES": "2", "SPEED_HZ": "1.5 GHz", "DRAIN_S": "9"}.items():
        monkeypatch.setenv(f"OFFRAMP_{name}", value)
    assert call("node some:app --drain 1min")[0] == 0
    [node] = started
    assert (node.name, node.cores, node.speed_hz, node.drain_s) == ("own", 2, 1.5e9, 60)


def test_decide_takes_units_and_finds_its_daemon_by_a_variable(serve, monkeypatch):
    server = serve(policy="least-loaded", nodes=[{"name": "a", "services": ["s"], "speed_hz": 1e9}])
    monkeypatch.setenv("OFFRAMP_TARGET", server.address)
    decision = result("decide --service s --deadline 1min --work 50Mcycles --size 125kB")
    assert decision["predicted_delay_s"] == pytest.approx(0.05 + 0.01)


@pytest.mark.parametrize(
    ("keys", "summary", "warning"),
    [
        ("", "1 with a price.", "no budget limits what is spent on 'cloud'"),
        ("budget = { amount = 5 }", "a budget of 5 in any 3600 s", "a restart forgets"),
        ('budget = { amount = 5 }\nstate_dir = "s"', "a budget of 5", None),
    ],
)
def test_check_shows_prices_and_the_budget(tmp_path, keys, summary, warning):
    node = 'name = "cloud", address = "c:1", services = ["x"], price_per_s = 1'
    (path := tmp_path / "site.toml").write_text(f"version = 1\n{keys}\nnodes = [{{ {node} }}]")
    code, out, error = call(f"check {path}")
    assert code == 0 and summary in out and (warning in error if warning else not error)
    assert not (tmp_path / "s").exists()
