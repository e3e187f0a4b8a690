"""A terminal that has its logs compressed by whichever server will be done first."""

import asyncio
import lzma
import sys

import offramp


async def compress(terminal: offramp.AsyncTerminal, lines: int) -> None:
    log = "".join(f"reading {n}: {n * n % 9973}\n" for n in range(lines)).encode()
    result = await terminal.run("compress", log, deadline_s=10.0)
    intact = lzma.decompress(result.output) == log
    print(f"{len(log)} bytes became {len(result.output)} on {result.place}, intact: {intact}")


async def main() -> None:
    async with offramp.AsyncTerminal(*sys.argv[1:], name="logger") as terminal:
        await asyncio.gather(*(compress(terminal, lines) for lines in range(1000, 7000, 1000)))


asyncio.run(main())
