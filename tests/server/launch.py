"""Starts and stops a server for the scripts in this folder."""

import json
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

CASES = Path(__file__).resolve().parents[2] / "demo" / "cases.jsonl"


def demo_cases() -> list[dict[str, Any]]:
    return [json.loads(line) for line in CASES.read_text(encoding="utf-8").splitlines()]


@contextmanager
def server_from_arguments() -> Iterator[str]:
    """Runs `BINARY serve [FLAG...]`, as the command line gives them, on loopback. Yields its URL once it is ready."""
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(f"usage: {sys.argv[0]} BINARY [SERVER FLAG...]")
    command = [sys.argv[1], "serve", "--host", "127.0.0.1", "--port", "0", *sys.argv[2:]]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, encoding="utf-8")
    assert process.stderr is not None
    try:
        url = wait_until_ready(process.stderr)
        # A pipe that nobody reads would fill up and stall the server.
        threading.Thread(target=sys.stderr.writelines, args=(process.stderr,), daemon=True).start()
        yield url
    finally:
        process.terminate()
        status = process.wait()
    if status != 0:
        sys.exit(f"the server ended with status {status}")


def wait_until_ready(log: Iterable[str]) -> str:
    """Takes the URL from the log, so the log level must be `info` or `debug`."""
    for line in log:
        sys.stderr.write(line)
        if " ready after " in line:
            return line.split()[-1]
    sys.exit("the server ended before it was ready")
