"""Writes requests.csv: a synthetic log of a gate with cameras, as a European spreadsheet saves it.

Each camera sends to one fixed server where it can, which is the habit that Offramp replaces.
"""

import random
from datetime import datetime, timedelta
from pathlib import Path

SERVERS = {"rack-a": 1.5, "rack-b": 1.0, "gatehouse": 0.6}  # relative speeds
# Each service's share of the requests, kB, ms at speed 1, and servers.
SERVICES = {
    "detect": (0.6, 120, 55, ["rack-a", "rack-b", "gatehouse"]),
    "read-plate": (0.3, 60, 90, ["rack-a", "rack-b"]),
    "inspect": (0.1, 600, 240, ["rack-a", "rack-b"]),
}
CAMERAS, ROWS, RATE_PER_S = 12, 1500, 22


def main() -> None:
    draw, moment = random.Random(1), datetime(2026, 3, 17, 7, 30)
    lines = [
        "Gate 3 requests (synthetic);;;;;;",
        ";;;;;;",
        "Timestamp;Camera;Service;Server;Size (kB);Run time (ms);Status",
    ]
    for _ in range(ROWS):
        moment += timedelta(seconds=draw.expovariate(RATE_PER_S))
        camera = draw.randrange(CAMERAS)
        [service] = draw.choices(list(SERVICES), [share for share, *_ in SERVICES.values()])
        _, size_kb, run_ms, servers = SERVICES[service]
        server, scale = servers[camera % len(servers)], draw.lognormvariate(0, 0.3)
        run_ms *= scale * draw.lognormvariate(0, 0.1) / SERVERS[server]
        stamp = moment.strftime("%d.%m.%Y %H:%M:%S,%f")[:-3]
        numbers = f"{size_kb * scale:.1f};{run_ms:.1f}".replace(".", ",")
        lines.append(f"{stamp};cam-{camera + 1:02};{service};{server};{numbers};OK")
    text = "\r\n".join([*lines, ""])
    Path(__file__).with_name("requests.csv").write_bytes(text.encode("utf-8-sig"))


if __name__ == "__main__":
    main()
