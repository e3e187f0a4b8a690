"""Reading request logs."""

import gzip
import pickle
import random
import tracemalloc

import numpy as np
import pytest

from offramp.errors import OfframpError
from offramp_sim.run import Run
from offramp_sim.scenario.variations import changed
from offramp_sim.traces import spool
from offramp_sim.traces.fields import parse_map
from offramp_sim.traces.tables import blocks, sorter, text
from offramp_sim.traces.trace import read_trace
from worlds import built_in, play

SCENARIO = built_in().scenario
CLEAN = "time,size,work\n0,100,2000.5\n0.25,300,4000\n1.5,200,9000\n"


def read(tmp_path, content, mapping=None, fit=False, scenario=SCENARIO):
    path = tmp_path / "log.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_trace(path, scenario, mapping, fit)


def lists(trace):
    return {field: values.tolist() for field, values in trace.columns.items()}


def at(*times):
    """The clean file, with these times."""
    return "time;size;work\n{};100;2000.5\n{};300;4000\n{};200;9000\n".format(*times)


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
        gzip.compress(CLEAN.encode("utf-16"), mtime=0),
        "Größe\n".encode("cp1252") + CLEAN.encode(),
        "sep=;\nTime;Size;Work\n0;100;2.000,5\n0,25;300;4.000\n1,5;200;9 000\n",
        "time;size;work\n0;100;2000,5\n0,25;300;4'000\n1,5;200 B;9 kcycles\n",
        "Time (ms),SIZE [KB],work_kcycles\n0,0.1,2.0005\n250,0.3,4\n1500,0.2,9\n".replace(
            "2.0005", "2000.5 cycles"
        ),
        CLEAN.replace("0.25", "\ufefftime,size,work\n0.25"),
        CLEAN.replace("0.25", "time,size,work\n0.25"),
        'time,size,work,note\n0,100,2000.5,"two\nlines"\n0.25,300,4000,\n1.5,200,9000,\n',
        at(1773732600.1, 1773732600.35, 1773732601.6),
        at(1773732600100, 1773732600350, 1773732601600),
        at("31.01.2026 23:59:59,75", "01.02.2026", "01.02.2026 00:00:01,25"),
        at("2/1/2026 9:00:00 AM", "2/1/2026 9:00:00.25 AM", "2/1/2026 9:00:01.5 AM"),
        at("1/31/26 11:59:59 PM", "1/31/26 11:59:59.25 PM", "2/1/26 12:00:00.5 AM"),
        at("31/Jan/2026:10:00:00 +0100", "31 Jan 2026 09:00:00.25 GMT", "2026-01-31T09:00:01.5Z"),
        at("10:00:00", "10:00:00.25", "10:00:01.5"),
        "date,time,size,work\n31/01/2026,23:59:59,100,2000.5\n31/01/2026,23:59:59.25,300,4000\n"
        "01/02/2026,00:00:00.5,200,9000\n",
        gzip.compress(
            b'{"Time": 0, "size": 100, "work": 2000.5}\r\n{"Time": 0.25, "size": "300", '
            b'"work": 4000}\n{"Time": 1.5, "size": 200, "work": 9e3, "more": [1]}',
            mtime=0,
        ),
    ],
)
def test_files_as_people_save_them_read_like_a_clean_one(tmp_path, content):
    assert lists(read(tmp_path, content)) == {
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
        ("time;size\n0;1.500\n", "row 2, column 'size'.*decimals or thousands"),
        ("time;size\n0;1.5\n1;2,5\n", "row 3, column 'size'.*decimal point"),
        ('{"time": 0}\n' * 60 + '{"time": 1, "work": 5}\n', "row 1, column 'work'.*a value"),
        ('{"time": 0}\n{"time": 1, "work": 5}\n', "row 1, column 'work'.*expected a value"),
        ('{"time": 0, "size": true}\n', "row 1, column 'size'.*found 'true'"),
        ("time\n01/02/2026 10:00\n02/02/2026 10:00\n", "row 3, column 'time'.*day or the month"),
        ("time\n46098.3125\n46098.3126\n", "row 2, column 'time'.*spreadsheet's date"),
        ("time\n23:59:00\n00:01:00\n", "row 3, column 'time'.*midnight"),
        ("time\n2026-01-31 10:00\n2026-02-30 10:00\n", "row 3, column 'time'.*day"),
        ("time\n1773732600\n0\n", "row 3, column 'time'.*days before row 2"),
        ("time,size (ms)\n0,1\n", "column 'size \\(ms\\)'.*expected a size.*not a time"),
        ("time,size (Mb)\n0,1\n", "B for bytes or bit for bits"),
        ("time,size\n0,5 ms\n", "row 2, column 'size'.*not a time"),
        ('time,note\n0,"open\n1,b\n2,c\n', "row 2: a quote opens here"),
        ('time,note\n0,"a\nb"\n\nsoon,c\n', "row 5, column 'time'"),
        ("time,size\n1,2\nTotal,2\n", "row 3, column 'time': found 'Total'"),
        ("time,cycles_per_bit\n0,1\n", "only with a column for the size"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "unfinished gzip"),
        (b"PK\x03\x04 and so on", "save it as CSV"),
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
    assert "deadline, service, priority, terminal" in " ".join(trace.notes)
    assert "to 1.56 times the nodes' capacity" in trace.notes[-1]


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
    with pytest.raises(OfframpError, match="--map priority= ignores the column"):
        read(tmp_path, "time,priority\n0,3\n")
    assert list(read(tmp_path, "time,priority\n0,3\n", parse_map(["priority="])).columns) == [
        "time"
    ]


@pytest.mark.parametrize(
    ("content", "pairs", "field", "expected"),
    [
        ("t\n46098.3125\n46098.3125173611\n", "time=t:d", "time", [0, 1.5]),
        ("t\n46098.25\n46098.5\n", "time=t:s", "time", [0, 0.25]),
        ("t\n01/02/2026\n02/02/2026\n", "time=t:dmy", "time", [0, 86_400]),
        ("t\n01/02/2026\n02/02/2026\n", "time=t:mdy", "time", [0, 31 * 86_400]),
        ("time,tokens\n0,10\n", "size=tokens:4B", "size", [40]),
        ("time,tokens\n0,10\n", "work=tokens:2e6", "work", [2e7]),
        ("time,size (kB)\n0,10\n", "size=size:KiB", "size", [10_240]),
        ("time,s,c\n0,2,100\n", "size=s:Mbit cycles_per_bit=c", "work", [2e8]),
        ("time,p\n0,75\n", "priority=p:%", "priority", [0.75]),
        ("time,r\n0,40\n", "uplink=r:Mbit/s", "uplink", [4e7]),
        ("time,ms\n0,2\n", "run_time=ms:ms", "work", [2e7]),  # the nodes' mean is 10 GHz
        ("time,run_time,node\n0,1,NODE-1\n1,1,local\n2,1,x\n", "", "work", [11e9, 1.2e9, 10e9]),
    ],
)
def test_a_column_takes_a_unit_or_a_scale(tmp_path, content, pairs, field, expected):
    assert lists(read(tmp_path, content, parse_map(pairs.split())))[field] == expected


def test_the_scenario_says_how_its_logs_are_read_and_flags_override_it(tmp_path):
    form = {"map": {"time": "at", "run_time": "a"}, "speeds_hz": {"node-0": "1 GHz"}}
    site = changed(SCENARIO, trace=form | {"decimal_mark": "comma"})
    content = "at;a;b;node\n0;1,500;3;node-0\n"
    assert lists(read(tmp_path, content, scenario=site))["work"] == [1.5e9]
    assert lists(read(tmp_path, content, {"run_time": "b"}, scenario=site))["work"] == [3e9]


def test_whatever_is_not_read_is_named(tmp_path):
    notes = read(tmp_path, "Monday\ntime,status\n0,ok\n\ntime,status\n1,ok\n").notes
    assert notes[:5] == (
        "Trace: 2 tasks over 1 s.",
        "Skipped what is above the header: row 1.",
        "Skipped the header where it repeats: row 5.",
        "Plain times are assumed to be in seconds; --map time=time:ms names another unit.",
        "Columns not read: 'status'.",
    )


@pytest.fixture
def small_buffers(monkeypatch):
    """So that some thousands of rows take the way of millions."""
    monkeypatch.setattr(spool, "IN_MEMORY_BYTES", 4096)
    monkeypatch.setattr(sorter, "BLOCK_ROWS", 2000)
    monkeypatch.setattr(blocks, "BLOCK_ROWS", 2000)
    monkeypatch.setattr(blocks, "FIRST_ROWS", 2)
    monkeypatch.setattr(text, "_CHUNK", 4096)


def shuffled(count):
    rows = [f"{i // 7},{i},t{i % 11}\n" for i in range(count)]
    random.Random(count).shuffle(rows)
    return rows


def test_shuffled_rows_give_the_same_tasks_even_where_times_are_tied(tmp_path, small_buffers):
    rows = shuffled(9000)
    trace = read(tmp_path, "time,size,terminal\n" + "".join(rows))
    assert trace.digest == read(tmp_path, "time,size,terminal\n" + "".join(sorted(rows))).digest
    assert sorted(trace.columns["size"]) == list(range(9000))
    assert trace.columns["time"].tolist() == [i // 7 for i in range(9000)]
    assert np.all(trace.columns["size"] // 7 == trace.columns["time"])
    as_filed = changed(SCENARIO, trace={"ties": "file"})
    sizes = read(tmp_path, "time,size,x\n" + "".join(rows), scenario=as_filed).columns["size"]
    assert sizes.tolist() == sorted((int(r.split(",")[1]) for r in rows), key=lambda i: i // 7)


@pytest.mark.parametrize(
    "times",
    [
        "2026-01-31 23:59:5{}.1234567",
        "2026-01-31T23:59:5{}-03:30",
        "31/Jan/2026:23:59:5{} +0100",
        "31/Jan/2026:23:59:5{}.250",
        "31.01.2026 23:59:5{},5",
        "177373260{}000",
    ],
)
def test_later_rows_are_read_and_checked_like_the_first(tmp_path, small_buffers, times):
    sizes = ["1", "2", "3,5", "1.004", "5 kB", "6e0"]
    content = "time;size\n" + "".join(f"{times.format(i)};{s}\n" for i, s in enumerate(sizes))
    expected = {"time": [0, 1, 2, 3, 4, 5], "size": [1, 2, 3.5, 1004, 5000, 6]}
    assert lists(read(tmp_path, content)) == expected
    with pytest.raises(OfframpError, match="row 9, column 'size': found '-7'"):
        read(tmp_path, f"{content}\n{times.format(6)};-7")


def test_memory_does_not_grow_with_the_rows(tmp_path, small_buffers):
    def peak_bytes(count):
        (tmp_path / "log.csv").write_text("time,size,terminal\n" + "".join(shuffled(count)))
        tracemalloc.start()
        try:
            assert len(read_trace(tmp_path / "log.csv", SCENARIO)) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(30_000) - peak_bytes(6000) < 24_000 * 8  # a row takes 32 bytes


def test_a_pickled_run_needs_no_file(tmp_path, small_buffers):
    run = Run(SCENARIO, trace=read(tmp_path, "time,size,x\n" + "".join(shuffled(900)), fit=True))
    (tmp_path / "log.csv").unlink()
    copy = pickle.loads(pickle.dumps(run))
    assert (copy.digest, play(copy)[0]) == (run.digest, play(run)[0])
    assert len(pickle.dumps(run.shortened(10))) < len(pickle.dumps(run)) / 2
