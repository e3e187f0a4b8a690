"""Logs as other programs write them, each with its tasks and what `init` should say."""

import json


def lines(*objects):
    return "".join(json.dumps(each) + "\n" for each in objects)


def combined(second, request, more="", status=200):
    return (
        f'198.51.100.{second} - - [09/May/2026:08:30:0{second} +0200] "{request}" {status} 17 '
        f'"-" "probe/2 \\"x\\" (a; b)"{more}\n'
    )


def haproxy(time, server, timers, path):
    return (
        f"May  9 08:30:01 lb haproxy[71]: 198.51.100.7:40112 [09/May/2026:08:30:{time}] web "
        f'pool/{server} {timers} 200 17 - - ---- 1/1/0/0/0 0/0 {{a|b}} "POST {path} HTTP/1.1"\n'
    )


def envoy(time, path, values, host, istio=""):
    return (
        f'[2026-05-09T08:30:{time}Z] "POST {path} HTTP/2" 200 - {istio}{values} "-" "probe/2" '
        f'"7f" "site.example" "{host}"{" outbound|80||pool - default" * bool(istio)}\n'
    )


TASKS = {
    "time": [0, 1.5],
    "size": [300, 500],
    "service": ["/scan", "/users"],
    "run_time": [0.04, 0.25],
    "node": ["a:80", "b:80"],
}
WITHOUT_NODES = {field: values for field, values in TASKS.items() if field != "node"}
LOGS = {
    "combined": (
        combined(1, "POST /scan?id=1 HTTP/1.1")
        + combined(2, "\\x16\\x03")
        + combined(3, "GET http://site.example/users/71/photo HTTP/1.0"),
        {"time": [0, 2], "service": TASKS["service"]},
        "Skipped lines that are not HTTP requests in the log's format: row 2.",
    ),
    "common with a virtual host": (
        'site.example:80 ::1 - ann [09/May/2026:08:30:01 +0200] "GET /scan HTTP/1.1" 200 -\n'
        'site.example:80 ::1 - - [09/May/2026:06:30:02 +0000] "GET /12 HTTP/1.1" 200 5\n',
        {"time": [0, 1], "service": ["/scan", "/"]},
        "It is a log of nginx or Apache.",
    ),
    "combined with ISO times": (
        '::1 - - [2026-05-09T08:30:01+02:00] "GET /scan HTTP/1.1" 200 5 "-" "-"\n'
        '::1 - - [2026-05-09T08:30:03+02:00] "GET /users/ HTTP/1.1" 200 5 "-" "-"\n',
        {"time": [0, 2], "service": TASKS["service"]},
        "It is a log of nginx or Apache.",
    ),
    "nginx with keys": (
        combined(1, "POST /scan H", ' urt="0.040" ua=a:80 request_length=300 msec=1778308201.040')
        + combined(
            1, "POST /scan H", ' urt="0.000" ua=c:80 request_length=1 msec=1778308201.5', 502
        )
        + combined(2, "POST /users H", ' urt="0.001, 0.250" ua=c:80, b:80 request_length=500')[:-1]
        + " msec=1778308202.750\n",
        TASKS,
        "Skipped requests that no server answered, which have no run time: row 2.",
    ),
    "ingress-nginx": (
        combined(1, "POST /scan H", " 300 0.041 [pool] [] a:80 17 0.040 200 7f")
        + combined(
            3, "POST /users H", " 500 0.3 [pool] [] c:80, b:80 0, 17 0.1, 0.250 502, 200 80"
        ),
        TASKS | {"time": [0, 1.79]},
        "An arrival is 'time_local' less 'upstream_response_time'.",
    ),
    "nginx in JSON": (
        lines(
            {"time": 7, "upstream": "a:80", "upstream_response_time": "0.040"},
            {"time": 8, "upstream": "-", "upstream_response_time": "-"},
            {"time": 8.5, "upstream": "a:80, b:80", "upstream_response_time": "0.003, 0.250"},
        ),
        {field: TASKS[field] for field in ("time", "run_time", "node")},
        "2 nodes",
    ),
    "HAProxy": (
        "May  9 08:30:00 lb haproxy[71]: Proxy web started.\n"
        + haproxy("01.250", "a", "0/9/1/40/51", "/scan")
        + haproxy("01.300", "<NOSRV>", "0/-1/-1/-1/0", "/scan")
        + haproxy("02.750", "b", "0/0/0/250/+250", "/users/0123456789abcdef01"),
        {f: TASKS[f] for f in ("time", "service", "run_time")} | {"node": ["pool/a", "pool/b"]},
        "no run time: row 3.",
    ),
    "Envoy and Istio": (
        envoy("01.250", "/scan", "300 17 44 40", "a:80")
        + envoy("01.300", "/scan", "300 0 1 -", "-")
        + envoy("02.750", "/users?x", "500 17 251 250", "b:80", istio='via_upstream - "-" '),
        TASKS,
        "It is a log of Envoy.",
    ),
    "Envoy in JSON": (
        lines(
            *(
                {"start_time": t, "path": p, "bytes_received": n, "duration": d, "upstream_host": h}
                for t, p, n, d, h in (
                    ("2026-05-09T08:30:01.250Z", "/scan", 300, 40, "a:80"),
                    ("2026-05-09T08:30:02.750Z", "/users", 500, 250, "b:80"),
                )
            )
        ),
        TASKS,
        "'duration' in ms",
    ),
    "JMeter": (
        "timeStamp,elapsed,label,responseCode,bytes,sentBytes\n1778308201250,40,/scan,200,17,300\n"
        "1778308201300,1,/scan,Non HTTP response code: x,9,0\n"
        "1778308202750,250,/users,200,17,500\n",
        WITHOUT_NODES,
        "Columns not read: 'responseCode', 'bytes'.",
    ),
    "Caddy": (
        lines(
            *(
                {"ts": ts, "request": {"uri": uri}, "bytes_read": n, "duration": d, "size": 17}
                for ts, uri, n, d in ((9.04, "/scan", 300, 0.04), (10.75, "/users/7", 500, 0.25))
            )
        ),
        WITHOUT_NODES,
        "Columns not read: 'size'.",
    ),
    "a start and an end": (
        "start_time,end_time\n2026-05-09 23:59:59,2026-05-10 00:00:03\n"
        "2026-05-10 00:00:09,2026-05-10 00:00:09.5\n",
        {"time": [0, 10], "run_time": [4, 0.5]},
        "A run time is from 'start_time' to 'end_time'.",
    ),
    "a wait before the start": (
        "submit_time,start_time,end_time\n0,5,9\n2,9,10\n",
        {"time": [0, 2], "run_time": [4, 1]},
        "A run time is from 'start_time' to 'end_time'.",
    ),
    "an end and a duration": (
        "end_time,duration\n30,28\n30.001,30.001\n",
        {"time": [0, 2], "run_time": [30.001, 28]},
        "An arrival is 'end_time' less 'duration'.",
    ),
    "ends alone": ("end\n3\n5\n", {"time": [0, 2]}, "the ends in 'end' are taken as arrivals"),
    "compact times": (
        "time\n20260509083059900\n20260509083100150\n",
        {"time": [0, 0.25]},
        "4 tasks/s",
    ),
    "times with no unit": (
        lines({"timestamp": 0}, {"timestamp": 250}),
        {"time": [0, 250]},
        "assumed to be in seconds; --map time=timestamp:ms",
    ),
    "times that lost digits": (
        "time\n1.77830E+12\n1.77831E+12\n",
        {"time": [0, 10_000]},
        "'1.77830E+12' have lost digits",
    ),
    "doubtful names": (
        "time,bytes,host\n0,17,x\n1,17,x\n",
        {"time": [0, 1]},
        "'bytes' is not the size. If it is, give --map size=bytes.",
    ),
    "long and many-lined cells": (
        f'time,text,size\n0,{"x" * 200_000},1\n1,"a, b, c\n7,d,8\n\ne",2\n2,   "f, g",3\n',
        {"time": [0, 1, 2], "size": [1, 2, 3]},
        "A quoted cell runs over several lines in row 3.",
    ),
    "over a thousand columns": (
        "time,size" + ",other" * 1200 + '\n0,1,"a\nb"' + ",1" * 1199 + "\n2,3" + ",1" * 1200,
        {"time": [0, 2], "size": [1, 3]},
        "A quoted cell runs over several lines in row 2.",
    ),
    "an accent in two forms": (
        "time,service\n0,caf\u00e9\n1,cafe\u0301\n",
        {"time": [0, 1], "service": ["caf\u00e9"] * 2},
        "1 service,",
    ),
    "a JSON array": (
        json.dumps(
            [{"time": 0, "input": {"size": 1.125}}, {"time": 2, "input": {"size": 3}}], indent=1
        ),
        {"time": [0, 2], "size": [1.125, 3]},
        "The size is in the column 'input.size'.",
    ),
}
