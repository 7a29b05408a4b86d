"""A web service that goes on answering, with urgent reads, while it swaps its model.

    GET  /score/<user>     reads the user's features from a file, and scores them
    POST /model/<version>  loads that version in the background, and then switches to it

This program starts the service on loopback, and is its own client. It needs `pip install aiohttp`.

    python examples/swap_model.py
"""

import asyncio
import tempfile
import time
from pathlib import Path

import numpy as np
from aiohttp import ClientSession, web

import gpuio

USERS, WIDTH, LAYERS = 4096, 1024, 32  # The model has 128 MiB.


class Service:
    def __init__(self, ctx: gpuio.Context, folder: Path) -> None:
        self.ctx, self.folder = ctx, folder
        self.model: dict = {}

    async def load(self, version: int) -> None:
        path = self.folder / f"model-{version}.safetensors"
        self.model = await self.ctx.load(path, priority="background")

    async def swap(self, request: web.Request) -> web.Response:
        try:
            await self.load(int(request.match_info["version"]))
        except (FileNotFoundError, gpuio.FormatError):
            raise web.HTTPNotFound(text="no such model: the old one stays") from None
        return web.json_response({"version": self.model["version"]})

    async def score(self, request: web.Request) -> web.Response:
        if (user := int(request.match_info["user"])) >= USERS:
            raise web.HTTPNotFound(text="no such user")
        features = self.ctx.empty(WIDTH, np.float32)
        offset = user * features.nbytes
        await self.ctx.read(self.folder / "users", features, offset, priority="urgent", timeout=5)
        model = self.model
        score = float((model["layers"][-1][0] * features).sum())
        return web.json_response({"version": model["version"], "score": score})


async def request_score(client: ClientSession, user: int) -> tuple[int, float]:
    """Return the version of the model that answered, and the seconds that the answer took."""
    started = time.perf_counter()
    async with client.get(f"/score/{user}") as response:
        answer = await response.json()
    if answer["score"] != answer["version"] * user * WIDTH:
        raise SystemExit(f"User {user} got a wrong answer: {answer}")
    return answer["version"], time.perf_counter() - started


async def main(folder: Path) -> None:
    async with gpuio.Context() as ctx:
        await ctx.write(folder / "users", np.arange(USERS, dtype=np.float32).repeat(WIDTH))
        for version in (1, 2):
            layers = [np.full((WIDTH, WIDTH), version, np.float32)] * LAYERS
            await ctx.save(
                folder / f"model-{version}.safetensors", {"version": version, "layers": layers}
            )

        service, app = Service(ctx, folder), web.Application()
        app.add_routes(
            [
                web.get(r"/score/{user:\d+}", service.score),
                web.post(r"/model/{version:\d+}", service.swap),
            ]
        )
        await service.load(1)
        await (runner := web.AppRunner(app)).setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            async with ClientSession(f"http://127.0.0.1:{runner.addresses[0][1]}") as client:
                answers = [await request_score(client, 1)]
                swapping = asyncio.ensure_future(client.post("/model/2"))
                while not swapping.done():
                    answers.append(await request_score(client, len(answers) % USERS))
                swapping.result().raise_for_status()
                final, _ = await request_score(client, 7)
        finally:
            await runner.cleanup()
    latencies = [seconds for _, seconds in answers[1:]]
    median_ms = np.median(latencies) * 1e3
    print(f"{len(latencies)} answers during the swap, in {median_ms:.1f} ms at the median")
    print(f"Version {answers[0][0]} served before it, and version {final} after.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        gpuio.run(main(Path(scratch)))
