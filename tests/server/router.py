"""Checks that smg, in front of a prefill and a decode worker, gives a plain server's replies. So must `local` mode.

usage: router.py BINARY [SERVER FLAG...]
"""

import json
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from exchange import KEY, Body, fetch, metric, send, wait_until
from launch import running, server_from_arguments

CASES = json.loads(Path(__file__).with_name("routes.json").read_text())
# smg takes no request without the served name.
MODEL = {"model": "demo"}
VARIES = {"id", "call_id", "item_id", "signature", "created", "created_at", "completed_at"}


def stable(text: str) -> Body:
    """JSON without its random ids and its times."""
    return json.loads(text, object_hook=lambda fields: {k: v for k, v in fields.items() if k not in VARIES})


def stream(url: str, path: str, body: Body) -> object:
    """A streamed reply, without what depends on timing: how choices interleave, and how many tokens share an event."""
    usage = {"stream_options": {"include_usage": True}} if path.endswith("completions") else {}
    lines = fetch(url, path, {**body, **usage, "stream": True}).splitlines()
    events = [stable(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]
    if path == "/generate":
        return events[-1]
    if not usage:
        return events
    *chunks, last = events
    choices = sorted((choice for chunk in chunks for choice in chunk["choices"]), key=lambda choice: choice["index"])
    if path == "/v1/chat/completions":
        return choices, last
    texts = [(choice["index"], character) for choice in choices for character in choice["text"]]
    scores = [score for choice in choices if choice["logprobs"] for score in choice["logprobs"]["token_logprobs"]]
    return texts, scores, [choice["finish_reason"] for choice in choices if choice["finish_reason"]], last


def replies(url: str) -> Iterator[tuple[Body, object]]:
    for case in CASES:
        path, body = case["path"], case["body"] | MODEL
        yield case, stable(fetch(url, path, body))
        if not path.endswith("count_tokens"):
            yield case, stream(url, path, body)


def listeners(pid: int) -> set[str]:
    """The addresses on which a process takes TCP connections or datagrams, in the hexadecimal of Linux."""
    files = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            files.add(str(descriptor.readlink()))
    tables = [*Path("/proc/net").glob("tcp*"), *Path("/proc/net").glob("udp*")]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return {row[1] for row in rows if row[2].endswith(":0000") and f"socket:[{row[9]}]" in files}


@contextmanager
def router(prefill: str, bootstrap: int, decode: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as api, socket.create_server(("127.0.0.1", 0)) as metrics:
        port, metrics_port = api.getsockname()[1], metrics.getsockname()[1]
    # A retry would hide a request that failed.
    flags = f"""--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {metrics_port}
        --disable-tokenizer-autoload --pd-disaggregation --prefill {prefill} {bootstrap} --decode {decode}
        --api-key {KEY} --disable-retries --log-level warn""".split()
    # With no hub and no proxy, it reaches nothing but the workers.
    process = subprocess.Popen([sys.executable, "-m", "smg.launch_router", *flags], env={"HF_ENDPOINT": "no-hub:"})
    url = f"http://127.0.0.1:{port}"

    def is_ready() -> bool:
        assert process.poll() is None, "the router has ended"
        with suppress(ConnectionRefusedError), closing(send(url, "/readiness")) as connection:
            return connection.getresponse().status == 200
        return False

    try:
        wait_until(is_ready)
        assert listeners(process.pid) == {f"0100007F:{own:04X}" for own in (port, metrics_port)}
        yield url
    finally:
        process.kill()
        process.wait()


def check_replies(plain: str, local: str, routed: str, prefill: str, decode: str) -> None:
    for (case, expected), (_, of_local), (_, of_router) in zip(*map(replies, (plain, local, routed)), strict=True):
        assert of_local == expected, (case, of_local, expected)
        assert of_router == expected, (case, of_router, expected)
    # Each sequence was handed over, and the router waited for prefill's reply instead of closing its connection.
    sequences = metric(plain, "time_to_first_token_seconds_count")
    wait_until(lambda: all(metric(one, "kv_transfer_latency_ms_count") == sequences for one in (prefill, decode)))
    assert metric(prefill, "num_aborted_requests_total") == metric(decode, "num_aborted_requests_total") == 0


def check_descriptions(plain: str, routed: str) -> None:
    assert [model["id"] for model in json.loads(fetch(routed, "/v1/models"))["data"]] == ["demo"]
    assert fetch(routed, "/get_model_info") == fetch(plain, "/get_model_info")
    fetch(routed, "/health_generate")


def check_flush(routed: str, prefill: str) -> None:
    assert metric(prefill, "kv_evictable_tokens") > 0
    fetch(routed, "/flush_cache", {})
    assert metric(prefill, "kv_evictable_tokens") == 0


def check_long_prompt(plain: str, routed: str) -> None:
    """A stream's headers come long before its hand-over ends."""
    body = {"text": "1" * 1500, "sampling_params": {"temperature": 0, "max_new_tokens": 4}, "return_logprob": True}
    assert stream(routed, "/generate", body) == stream(plain, "/generate", body)


def check_refusal(plain: str, routed: str) -> None:
    """Agents compact their history on its code or its words."""
    body = {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 10**6, **MODEL}
    for streamed in (False, True):
        direct, passed = (fetch(url, CASES[0]["path"], {**body, "stream": streamed}, 400) for url in (plain, routed))
        assert json.loads(direct)["error"]["message"] in passed, passed


def check_leaving(routed: str, prefill: str, decode: str, streamed: bool) -> None:
    steps = metric(prefill, "steps_total")
    with closing(send(routed, "/generate", {"text": "23"[streamed] * 60_000, "stream": streamed})):
        wait_until(lambda: metric(prefill, "steps_total") > steps)
    wait_until(lambda: metric(prefill, "kv_used_tokens") == metric(decode, "kv_used_tokens") == 0)
    assert metric(prefill, "steps_total") - steps < 60_000 // 512, "the whole prompt was computed"


def main() -> None:
    common = ["--api-key", KEY, "--max-total-tokens=65536", "--chunked-prefill-size=512"]
    with ExitStack() as stack:
        plain, local, decode = (
            stack.enter_context(server_from_arguments(*common, f"--disaggregation-mode={mode}"))
            for mode in ("null", "local", "decode")
        )
        flags = [*common, "--disaggregation-mode=prefill", "--disaggregation-bootstrap-port=0"]
        worker = stack.enter_context(running(*flags))
        prefill = worker.url
        routed = stack.enter_context(router(prefill, worker.bootstrap_port, decode))
        check_replies(plain, local, routed, prefill, decode)
        check_descriptions(plain, routed)
        check_flush(routed, prefill)
        check_long_prompt(plain, routed)
        check_refusal(plain, routed)
        for streamed in (False, True):
            check_leaving(routed, prefill, decode, streamed)
    print(f"smg and local mode gave a plain server's replies to {len(CASES)} requests, streamed and not")


if __name__ == "__main__":
    main()
