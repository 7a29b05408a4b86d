"""Runs snippets in this process, and saves what each printed.

    python runner.py JOB.json

The job has `groups`, each a list of snippets that share a folder and their names, and
`are_docstrings`. What snippet N of group G printed goes to G-N.out, beside the job.
"""

import ast
import asyncio
import contextlib
import inspect
import json
import os
import shutil
import signal
import subprocess
import sys
import types
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"

# docs/reference/index.md describes these names and files.
BEFORE_A_DOCSTRING = """
import asyncio, gpuio, numpy as np
ctx = await gpuio.Context().__aenter__()
np.resize(np.arange(256, dtype=np.uint8), 1 << 20).tofile("data.bin")
np.save("features.npy", np.arange(64_000, dtype=np.float32).reshape(1000, 64))
"""
SAMPLE_MODEL = """
await ctx.save("model.safetensors", {"weight": np.ones((4, 8), "f4"), "bias": np.zeros(4, "f4")})
"""


class Session:
    """The names, the event loop and the background commands that a group's snippets share."""

    def __init__(self, stack):
        self.stack = stack
        self.main = sys.modules["__main__"] = types.ModuleType("__main__")
        self.loop = asyncio.new_event_loop()
        stack.callback(self.loop.close)

    def run(self, snippet):
        if snippet["file_name"]:
            file = Path(snippet["file_name"])
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(snippet["code"])
        elif snippet["ready_text"]:
            self.start_in_background(snippet)
        elif snippet["language"] == "sh":
            subprocess.run(["bash", "-eo", "pipefail", "-c", snippet["code"]], check=True)
        else:
            self.run_python("\n" * (snippet["line"] - 1) + snippet["code"], snippet["path"])

    def run_python(self, source, path="<setup>"):
        code = compile(source, path, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        result = eval(code, vars(self.main))
        if code.co_flags & inspect.CO_COROUTINE:
            self.loop.run_until_complete(result)

    def start_in_background(self, snippet):
        process = subprocess.Popen(
            ["bash", "-ec", snippet["code"]],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self.stack.callback(stop, process)
        for line in process.stdout:
            print(line, end="")
            if snippet["ready_text"] in line:
                return
        raise RuntimeError(f"the command ended without printing {snippet['ready_text']!r}")


def stop(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)
    process.communicate()


def run_group(snippets, folder, is_docstring):
    folder.mkdir()
    os.chdir(folder)
    sys.path[0] = str(folder)
    with contextlib.ExitStack() as stack:
        session = Session(stack)
        if is_docstring:
            session.run_python(BEFORE_A_DOCSTRING)
            session.main._given_ctx = session.main.ctx
            stack.callback(session.run_python, "await _given_ctx.__aexit__(None, None, None)")
            if any("model.safetensors" in snippet["code"] for snippet in snippets):
                session.run_python(SAMPLE_MODEL)
        elif any("examples/" in snippet["code"] for snippet in snippets):
            shutil.copytree(EXAMPLES, "examples")
        for number, snippet in enumerate(snippets):
            with open(f"{folder}-{number}.out", "w") as output:
                os.dup2(output.fileno(), 1)
            try:
                session.run(snippet)
            except BaseException as error:  # SystemExit too, whose status might be 0.
                place = f"{snippet['path']}:{snippet['line']}"
                raise RuntimeError(f"in the snippet at {place}") from error
            sys.stdout.flush()


def main(job_file):
    job = json.loads(job_file.read_text())
    for number, snippets in enumerate(job["groups"]):
        run_group(snippets, job_file.with_name(str(number)), job["are_docstrings"])


if __name__ == "__main__":
    main(Path(sys.argv.pop()))
