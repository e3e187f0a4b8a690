"""Logs as other programs write them, through `init` and the scenario that it writes."""

import gzip
import os
import threading
import zipfile
from pathlib import Path

import duckdb
import pytest

from in_process import call, result
from offramp_sim.scenario.model import load_scenario
from offramp_sim.traces.tables import text
from offramp_sim.traces.tables.database import open_database
from offramp_sim.traces.trace import read_trace
from sample_logs import LOGS, TASKS, combined, lines


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def init(content=None, flags=""):
    """Its exit code, and all that it prints."""
    if content is not None:
        Path("log").write_bytes(content.encode() if isinstance(content, str) else content)
    code, out, errors = call(f"init --force --trace log {flags}")
    return code, errors + out


def read(content=None, flags=""):
    """The log's fields by the scenario of `init`, with names and run times; and what it said."""
    code, said = init(content, flags)
    assert code == 0, said
    site = load_scenario("scenario.toml")
    trace = read_trace(Path("log"), site)
    fields = {field: values.tolist() for field, values in trace.columns.items()}
    if "service" in fields:
        fields["service"] = [site.services[int(i)].name for i in fields["service"]]
    if "node" in fields:
        fields["node"] = [trace.node_names[int(i)] for i in fields["node"]]
    if speeds := site.trace.speeds_hz:
        places = fields.get("node", ["other"] * len(trace))
        cycles = zip(fields.pop("work"), places, strict=True)
        fields["run_time"] = [round(work / speeds[place], 9) for work, place in cycles]
    fields.pop("terminal", None)
    return fields, said


@pytest.mark.parametrize("name", LOGS)
def test_a_log_gives_its_tasks_and_says_how(name):
    content, expected, words = LOGS[name]
    fields, said = read(content)
    assert fields == expected
    assert words in said


def test_what_a_site_appended_to_an_access_log_is_read_only_when_mapped():
    content = combined(1, "GET /a H", " 300 40000") + combined(2, "GET /a H", " 500 250000")
    assert "'extra_1', 'extra_2'" in init(content)[1]
    fields, _ = read(flags="--map size=extra_1 --map run_time=extra_2:us")
    assert (fields["size"], fields["run_time"]) == (TASKS["size"], TASKS["run_time"])


@pytest.mark.parametrize(
    ("name", "column", "run_s"), [("HAProxy", "Ta", 0.051), ("Envoy and Istio", "duration", 0.044)]
)
def test_a_run_time_that_leaves_out_the_replys_body_is_pointed_out(name, column, run_s):
    assert f"If replies are streamed, give --map run_time={column}." in init(LOGS[name][0])[1]
    fields, said = read(flags=f"--map run_time={column}")
    assert (fields["run_time"][0], "streamed" in said) == (run_s, False)


def test_a_programs_other_columns_are_left_alone_where_a_map_gives_the_time():
    Path("log").write_text(LOGS["JMeter"][0])
    site = load_scenario("reference")
    assert read_trace(Path("log"), site, {"time": "timeStamp"}).fields == ("time",)
    trace = read_trace(Path("log"), site, {"time": "timeStamp", "run_time": "elapsed"})
    assert trace.columns["work"].tolist() == [0.04 * 10e9, 0.25 * 10e9]


def test_an_end_that_is_mapped_as_the_time_is_pointed_out():
    said = init(LOGS["an end and a duration"][0], "--map time=end_time")[1]
    assert "If it is the end, give --map end=end_time" in said


@pytest.mark.parametrize("content", ["5|1|scan\n7|2|scan\n", "Gate\n5,0;1;scan\n7,0;2;scan\n"])
def test_a_file_with_no_header_has_its_columns_by_number(content):
    code, said = init(content)
    assert (code, "choose from '1', '2', '3'; it has no header" in said) == (1, True)
    fields, _ = read(flags="--map time=1 --map size=2 --map service=3")
    assert fields == {"time": [0, 2], "size": [1, 2], "service": ["scan", "scan"]}


def test_bad_rows_stop_the_run_or_are_skipped_and_counted():
    content = "time,size,service\n0,1,a\n1,,gone\n\n2,2,\n3,3,a,extra\n4,-1,a\n5,5,b\n"
    code, said = init(content)
    assert (code, "--skip-bad-rows skips and counts such rows" in said) == (1, True)
    fields, said = read(flags="--skip-bad-rows")
    assert fields == {"time": [0, 5], "size": [1, 5], "service": ["a", "b"]}
    assert "Skipped bad rows: rows 3, 5, 6, 7." in said
    assert "has no rows left" in init("time\nnever\n", "--skip-bad-rows")[1]


def test_coarse_times_are_named_and_can_be_spread():
    rows = "".join(f"{i // 20},50\n" for i in range(200))
    assert "spread over each step" in init("time,run_time_ms\n" + rows, "--deadline 200ms")[1]
    line = "simulate --scenario scenario.toml --trace log --policy least-loaded"
    assert result(line)["drop_rate"] < 0.02
    path = Path("scenario.toml")
    path.write_text(path.read_text().replace('ties = "spread"', ""))
    assert "steps of 1 s" in call(line)[2]
    assert result(line)["drop_rate"] > 0.15 > 0.02 > result(f"{line} --spread")["drop_rate"]
    assert "too coarse" not in call(f"{line} --deadline 5s")[2]


@pytest.mark.parametrize(
    ("encoding", "name", "flags", "words"),
    [
        ("utf-8", "Prüfung", "", ""),
        ("cp1252", "ÄÖÜ µ", "", "Read as Windows-1252 text"),
        ("utf-16-le", "Prüfung", "", "Read as utf-16-le text"),
        ("shift_jis", "検出", "--encoding shift_jis", "Read as shift_jis text"),
    ],
)
def test_an_encoding_is_found_however_late_it_shows_or_is_given(encoding, name, flags, words):
    content = f"time,service,note\n0,a,{'x' * 300_000}\n1,{name},\n"
    fields, said = read(content.encode(encoding), flags)
    assert fields["service"] == ["a", name]
    assert words in said and ("Read as" in said) == bool(words)


@pytest.mark.parametrize("ending", ["é", "検", "😀", "éééé", "検検検", "a😀😀"])
def test_utf_8_is_found_though_a_character_spans_the_samples_end(ending, monkeypatch):
    start = "time,service\n0,a"
    monkeypatch.setattr(text, "_CHUNK", len(start) + 1)
    Path("log").write_text(f"{start}{ending}\n", "utf-8")
    with text.open_text(Path("log")) as lines:
        assert "".join(lines) == f"{start}{ending}\n"


def test_names_stay_text_and_duckdb_fetches_no_extension():
    name, path = "a'b\"); --", Path("it's [a]*.log")
    site = load_scenario("reference")
    for content in (f"time,{name}\n0,7\n", lines({"time": 0, name: 7})):
        path.write_text(content)
        assert read_trace(path, site, {"size": name}).columns["size"].tolist() == [7]
    with open_database(path) as database:
        settings = "SELECT value FROM duckdb_settings() WHERE name LIKE 'auto%_known_extensions'"
        assert database.run(settings) == [("false",)] * 2


def test_a_wrong_encoding_is_said():
    content = "time,service\n0,a\n1,é\n".encode("cp1252")
    assert "Characters that are not utf-8 became" in init(content, "--encoding utf-8")[1]
    assert init(flags="--encoding utf-9")[0] == 2


def test_parquet_gives_its_typed_and_nested_columns():
    duckdb.execute(
        "COPY (SELECT TIMESTAMPTZ '2026-05-09 08:30:00+02' + INTERVAL (1500 * i) MILLISECOND AS ts,"
        " {'size': 1.125 + i} AS input, INTERVAL 40 MILLISECOND AS duration, 'scan' AS service"
        " FROM range(2) AS numbers(i)) TO 'log' (FORMAT parquet)"
    )
    assert read(flags="--decimal-mark comma")[0] == {
        "time": [0, 1.5],
        "size": [1.125, 2.125],
        "service": ["scan", "scan"],
        "run_time": [0.04, 0.04],
    }
    assert "unfinished Parquet file" in init(Path("log").read_bytes()[:-9])[1]


def write_workbook(**sheets):
    """Rows by number. A float above 40,000 is shown as a date."""

    def cell(value):
        if isinstance(value, str):
            return f'<c t="inlineStr"><is><t>{value}</t></is></c>'
        return f'<c s="{int(value > 40_000)}"><v>{value}</v></c>'

    def related(*targets):
        each = (
            f'<Relationship Id="r{i}" Type="x/{t}" Target="{p}"/>'
            for i, (t, p) in enumerate(targets)
        )
        return f"<Relationships>{''.join(each)}</Relationships>"

    listed = "".join(f'<sheet name="{name}" r:id="r{i}"/>' for i, name in enumerate(sheets))
    formats = '<cellXfs><xf numFmtId="0"/><xf numFmtId="22"/></cellXfs>'
    with zipfile.ZipFile("log", "w") as book:
        book.writestr("_rels/.rels", related(("relationships/officeDocument", "xl/workbook.xml")))
        book.writestr("xl/workbook.xml", f"<workbook><sheets>{listed}</sheets></workbook>")
        book.writestr("xl/styles.xml", f"<styleSheet>{formats}</styleSheet>")
        paths = [("worksheet", f"worksheets/{name}.xml") for name in sheets]
        book.writestr("xl/_rels/workbook.xml.rels", related(*paths))
        for name, rows in sheets.items():
            data = "".join(f'<row r="{n}">{"".join(map(cell, r))}</row>' for n, r in rows.items())
            sheet = f"<worksheet><sheetData>{data}</sheetData></worksheet>"
            book.writestr(f"xl/worksheets/{name}.xml", sheet)


def test_a_workbook_gives_the_sheet_with_the_times_and_names_its_rows():
    rows = {2: ["Gate"], 4: ["Time", "Size"], 5: [46151.0, 1.125], 6: [46151 + 1.5 / 86_400, "2,5"]}
    write_workbook(About={1: ["Made by the gate"]}, Requests=rows)
    fields, said = read()
    assert fields == {"time": [0, 1.5], "size": [1.125, 2.5]}
    assert "Read the sheet 'Requests', and not 'About'." in said
    write_workbook(Requests=rows | {9: [46152.5, "lots"]})
    assert "row 9, column 'Size': found 'lots'" in init()[1]


def test_a_pipe_is_read_though_its_last_row_settles_the_first():
    os.mkfifo("log")
    content = gzip.compress(b"time;size\n0;1.500\n1;2,5\n")
    writer = threading.Thread(target=Path("log").write_bytes, args=[content])
    writer.start()
    trace = read_trace(Path("log"), load_scenario("reference"))
    writer.join()
    assert trace.columns["size"].tolist() == [1500, 2.5]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("start,end\n5,4\n", "row 2, column 'end': found '4'; expected an end from 0"),
        ('<?xml version="1.0"?>\n<testResults/>\n', "is XML; save it as CSV"),
        ("time size\n0 1\n", "each line is one cell, since it has no commas"),
        (bytes(range(256)), "is not text, Parquet or a workbook"),
        ('time,a\n0,"open\n1,b\n2,"c"\n3,d\n', "row 2: a quote opens here"),
        ('[{"time": 0}, {"time": ', "cannot read log"),
    ],
)
def test_a_wrong_log_is_refused_with_the_cause(content, message):
    code, said = init(content)
    assert (code, message in said) == (1, True), said
