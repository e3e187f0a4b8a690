"""Kills a gateway with SIGKILL under traffic, starts it again, and compares its drop rates.

    python benchmarks/soak_restart.py [--rounds N]

The site declares nothing: two servers run four requests at once in 150 ms, and four run one in
1.2 s, which is past the deadline of 500 ms. The ten seconds after the restart have the same
arrivals as the ten before the kill. Requests that the kill cuts off are the outage, and are left
out. It exits with 1 if, with `state_dir`, any round's drop rate rises by over 0.02.
"""

import argparse
import asyncio
import contextlib
import random
import sys
import tempfile
import time
from collections.abc import AsyncIterator

import aiohttp
from aiohttp import web
from daemons import daemon

SERVERS = [(4, 0.15)] * 2 + [(1, 1.2)] * 4  # slots, and the time of a request
RATE_PER_S, DEADLINE_S = 35.0, 0.5
WARM_UP_S, WINDOW_S = 30.0, 10.0
MOST_RISE = 0.02


@contextlib.asynccontextmanager
async def server(slots: int, run_s: float) -> AsyncIterator[str]:
    """It finishes a request even if its caller has left."""
    free = asyncio.Semaphore(slots)

    async def serve(request: web.BaseRequest) -> web.Response:
        if request.method != "POST":
            return web.Response(status=404)
        async with free:
            await asyncio.sleep(run_s)
        return web.Response()

    protocol = web.Server(serve, access_log=None)
    listening = await asyncio.get_running_loop().create_server(protocol, "127.0.0.1", 0)
    try:
        yield f"http://127.0.0.1:{listening.sockets[0].getsockname()[1]}"
    finally:
        listening.close()
        await protocol.shutdown()


async def is_on_time(session: aiohttp.ClientSession, url: str) -> bool | None:
    """None: the gateway was gone."""
    began_s = time.monotonic()
    try:
        async with session.post(url) as reply:
            return reply.status == 200 and time.monotonic() - began_s <= DEADLINE_S
    except aiohttp.ClientError:
        return None


async def send(
    session: aiohttp.ClientSession, url: str, seed: str, duration_s: float
) -> list["asyncio.Task[bool | None]"]:
    """Returns at the end of that time, with the last requests still in flight."""
    draw, began_s, at_s, sent = random.Random(seed), time.monotonic(), 0.0, []
    while (at_s := at_s + draw.expovariate(RATE_PER_S)) < duration_s:
        await asyncio.sleep(began_s + at_s - time.monotonic())
        sent.append(asyncio.create_task(is_on_time(session, url)))
    return sent


async def drop_rates(seed: int, with_state: bool) -> tuple[float, float]:
    """Before the kill, and after the restart."""
    async with contextlib.AsyncExitStack() as stack:
        settings = f'routes = [{{ path = "/", service = "app", deadline_s = {DEADLINE_S} }}]\n'
        for number, (slots, run_s) in enumerate(SERVERS):
            address = await stack.enter_async_context(server(slots, run_s))
            settings += f'[[nodes]]\nname = "{number}"\naddress = "{address}"\nservices = ["app"]\n'
        flags = ["--gateway", "127.0.0.1:0"]
        if with_state:
            flags += ["--state-dir", stack.enter_context(tempfile.TemporaryDirectory())]
        session = await stack.enter_async_context(aiohttp.ClientSession())
        # It starts on another thread, since it looks at the servers, which run on this one.
        first = await asyncio.to_thread(stack.enter_context, daemon(*flags, settings=settings))
        warm_up = await send(session, first.gateway, f"warm-up {seed}", WARM_UP_S)
        before = await send(session, first.gateway, f"window {seed}", WINDOW_S)
        first.process.kill()
        first.process.wait()
        await asyncio.gather(*warm_up)
        answered = [result for result in await asyncio.gather(*before) if result is not None]
        second = await asyncio.to_thread(stack.enter_context, daemon(*flags, settings=settings))
        after = await asyncio.gather(
            *await send(session, second.gateway, f"window {seed}", WINDOW_S)
        )
        return 1 - answered.count(True) / len(answered), 1 - after.count(True) / len(after)


def main(rounds: int) -> int:
    worst = -1.0
    for seed in range(rounds):
        for with_state in (True, False):
            before, after = asyncio.run(drop_rates(seed, with_state))
            arm = f"{'with' if with_state else 'without'} state_dir"
            print(f"seed {seed}, {arm}: {before:.3f} before, {after:.3f} after", flush=True)
            worst = max(worst, after - before) if with_state else worst
    return int(worst > MOST_RISE)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=3)
    sys.exit(main(parser.parse_args().rounds))
