"""Reading request logs."""

import numpy as np
import pytest

from offramp.errors import OfframpError
from offramp_sim.run import Run
from offramp_sim.trace import parse_map, read_trace
from worlds import built_in, play

SCENARIO = built_in().scenario
CLEAN = "time,size,work\n0,100,2000.5\n0.25,300,4000\n1.5,200,9000\n"


def read(tmp_path, content, mapping=None, fit=False):
    path = tmp_path / "log.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_trace(path, SCENARIO, mapping, fit)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n").rstrip(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace(",", "\t"),
        'time,size,work\n20260131235959,100,"2,000.5"\n20260131235959.25,300,"4,000.0"\n'
        "2026/02/01 00:00:00.5,200,9000\n",
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", " , ").upper(),
        "Requests, by time of day\n\n" + CLEAN.replace("\n", "\n,,\n"),
        "time,size,work\n11.5,200,9000\n10,100,2000.5\n10.25,300,4000\n",
        "time,size,work,note\n2026-01-31 23:59:59.0000000,100,2000.5,\n"
        '2026-01-31T23:59:59.25,300,4000,"a, b"\n2026-02-01 00:00:00.5,200,9e3\n',
    ],
)
def test_files_as_people_save_them_read_like_a_clean_one(tmp_path, content):
    columns = read(tmp_path, content).columns
    assert {field: values.tolist() for field, values in columns.items()} == {
        "time": [0, 0.25, 1.5],
        "size": [100, 300, 200],
        "work": [2000.5, 4000, 9000],
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("time,size\n", "no rows"),
        ("timestamp,size\n1,2\n", "no column 'time'.*; did you mean 'timestamp'"),
        ("time,size,Size\n1,2,3\n", "several columns"),
        ("time,size\n1,2\n2,lots\n", "row 3, column 'size'.*: found 'lots'"),
        ("time,size\n1,\n", "row 2, column 'size'.*: found ''"),
        ("time,work\n1,0\n", "row 2, column 'work'.*above 0"),
        ("time,size\n1,nan\n", "row 2, column 'size'"),
        ("time,size\n1,2,5\n", "row 2: 3 cells"),
        ('time,size\n1,"1,234"\n', "row 2, column 'size'.*decimals or thousands"),
        ("time;size\n0,5;1.500\n", "row 2, column 'size'.*decimals or thousands"),
        (
            '{"time": 0}\n{"time": 1, "work": 5}\n',
            "row 2: it has 'work', which the first row lacks",
        ),
        ("time,size\n01/02/2026 10:00,2\n", "row 2, column 'time'.*a time like"),
        ("time\n2026-01-31 10:00Z\n2026-01-31 10:01\n", "row 3.*time zone"),
        ("time,service\n1,servce-1\n", "row 2.*did you mean 'service-1'"),
    ],
)
def test_a_wrong_file_names_the_row_the_column_and_the_cause(tmp_path, content, message):
    with pytest.raises(OfframpError, match=message):
        read(tmp_path, content)


def test_fit_gives_the_scenarios_means_and_says_so(tmp_path):
    mapping = parse_map(["time=at", "work=tokens"])
    trace = read(tmp_path, CLEAN.replace("time", "at").replace("work", "tokens"), mapping, fit=True)
    assert np.diff(trace.columns["time"]).mean() == pytest.approx(1 / 2500)
    assert trace.columns["size"].mean() == pytest.approx(112_500)
    assert trace.columns["work"].mean() == pytest.approx(50e6)
    assert "deadline, service, priority, terminal" in trace.notes[1]
    assert "to 1.56 times the nodes' capacity" in trace.notes[2]


def test_a_trace_runs_to_its_end_with_its_own_fields(tmp_path):
    content = "time,service,terminal,deadline,priority\n0,service-2,b,5,1\n300,service-4,a,7,0.5\n"
    _, tasks = play(Run(SCENARIO, trace=read(tmp_path, content)))
    fields = ["arrival_s", "service", "terminal", "deadline_s", "priority"]
    assert tasks[fields].tolist() == [(0, 2, 1, 5, 1), (300, 4, 0, 7, 0.5)]
    assert np.all(tasks["work_cycles"] >= 15e6)


def test_json_lines_with_work_by_size(tmp_path):
    path = tmp_path / "log.jsonl"
    path.write_text('{"t": 5, "size": 10, "c": 4, "ids": [1]}\n\n{"c": 2, "size": 30, "t": 7}\n')
    columns = read_trace(path, SCENARIO, {"time": "t", "cycles_per_byte": "c"}).columns
    assert (columns["time"].tolist(), columns["work"].tolist()) == ([0, 2], [40, 60])
    path.write_text('{"time": 5}\n{"time": 6')
    with pytest.raises(OfframpError, match="row 2: expected one JSON object"):
        read_trace(path, SCENARIO)


def test_a_column_that_only_shares_a_fields_name_can_be_ignored(tmp_path):
    with pytest.raises(OfframpError, match="--map priority= ignores it"):
        read(tmp_path, "time,priority\n0,3\n")
    assert list(read(tmp_path, "time,priority\n0,3\n", parse_map(["priority="])).columns) == [
        "time"
    ]
