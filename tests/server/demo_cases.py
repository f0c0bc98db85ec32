"""Sends all the demo's cases to a server at once, as token ids and as chats. Needs only Python.

usage: demo_cases.py BINARY [SERVER FLAG...]
"""

import json
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from launch import demo_cases, server_from_arguments

Json = dict[str, Any]

# Below this lead of the best logit, rounding to bf16 and FP8 may pick another token.
SAFE_MARGIN = 4
NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def post(url: str, body: Json) -> Json:
    try:
        with NO_PROXY.open(url, json.dumps(body).encode(), timeout=600) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        raise OSError(f"status {error.code}: {error.read().decode()}") from error


def expect(got: object, wanted: object) -> None:
    if got != wanted:
        raise ValueError(f"got {got}, wanted {wanted}")


def meaning(message: Json) -> object:
    """What a message says, without its calls' random ids or the spelling of their JSON."""
    functions = [call["function"] for call in message.get("tool_calls", [])]
    calls = [(function["name"], json.loads(function["arguments"])) for function in functions]
    return message["content"], message.get("reasoning_content"), calls


def as_ids(url: str, case: Json) -> None:
    params = {"temperature": 0, "max_new_tokens": case["request"]["max_tokens"]}
    reply = post(f"{url}/generate", {"input_ids": case["prompt_ids"], "sampling_params": params})
    expect(reply["text"], case["output_text"])
    expect(reply["output_ids"], case["output_ids"])


def as_chat(url: str, case: Json) -> None:
    reply = post(f"{url}/v1/chat/completions", case["request"])
    expect(meaning(reply["choices"][0]["message"]), meaning(case["right_message"]))
    expect(reply["usage"]["prompt_tokens"], len(case["prompt_ids"]))
    expect(reply["usage"]["completion_tokens"], len(case["output_ids"]))


def main() -> int:
    cases = demo_cases()
    with server_from_arguments() as url, ThreadPoolExecutor(2 * len(cases)) as pool:
        checks = {
            f"case {line} ({case['kind']}) {check.__name__}": pool.submit(check, url, case)
            for line, case in enumerate(cases, start=1)
            for check in (as_ids, as_chat)
            if case["margin"] >= SAFE_MARGIN
        }
        failures = [f"{name}: {check.exception()}" for name, check in checks.items() if check.exception()]
        print(*failures, f"{len(checks) - len(failures)} passed, {len(failures)} failed", sep="\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
