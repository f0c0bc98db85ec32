"""Plain HTTP to a server or a router, for the scripts that need no SDK."""

import http.client
import json
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

Body = dict[str, Any]

# Every request has it, and a server without `--api-key` ignores it.
KEY = "sesame"
PATIENCE = 300


def send(url: str, path: str, body: Body | None = None) -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=PATIENCE)
    headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
    if body is None:
        connection.request("GET", path, headers=headers)
    else:
        connection.request("POST", path, json.dumps(body), headers)
    return connection


def fetch(url: str, path: str, body: Body | None = None, status: int = 200) -> str:
    with closing(send(url, path, body)) as connection:
        response = connection.getresponse()
        text = response.read().decode()
    assert response.status == status, (url, path, body, response.status, text)
    return text


def metric(url: str, name: str) -> float:
    [line] = [line for line in fetch(url, "/metrics").splitlines() if line.startswith(f"lockstream:{name}{{")]
    return float(line.split()[-1])


def wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
