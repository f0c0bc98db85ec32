"""Starts a server and measures its time per token through HTTP. Needs only Python.

For each count, that many streaming requests are sent at once. `ms_per_token` covers the stretch in which all of them
decode together: from when each has its first token until one has its last, which is `steps` tokens of each.
`prompt_tokens_per_s` covers the time before it, the decode steps between the prompts included.
"""

import argparse
import json
import random
import re
import selectors
import socket
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "server"))
from launch import server_from_arguments

# An event holds the whole reply so far, and may add several tokens to it.
COUNT_KEY = b'"completion_tokens":'
NUMBER = re.compile(rb"\d+")


@dataclass
class Reply:
    """When a stream brought tokens, and how many it had brought by then."""

    marks: list[tuple[float, int]] = field(default_factory=list)
    tokens: int = 0
    unread: bytes = b""

    def take(self, data: bytes, now: float) -> None:
        """Reads only the latest count. What follows it stays, since it may be an error or half an event."""
        self.unread += data
        at = self.unread.rfind(COUNT_KEY, 0, self.unread.rfind(b"\n\n") + 1)
        if at >= 0 and (number := NUMBER.match(self.unread, at + len(COUNT_KEY))):
            self.unread = self.unread[number.end() :]
            if int(number[0]) > self.tokens:
                self.tokens = int(number[0])
                self.marks.append((now, self.tokens))


def request(args: argparse.Namespace, tokens: int) -> bytes:
    prompt = random.choices(range(args.vocab), k=args.prompt)
    seed = random.getrandbits(63)
    params = {"temperature": args.temperature, "seed": seed, "max_new_tokens": tokens, "ignore_eos": True}
    body = json.dumps({"input_ids": prompt, "sampling_params": params, "stream": True})
    # With HTTP/1.0 the reply has no chunk framing, and ends when the connection does.
    head = f"POST /generate HTTP/1.0\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    return f"{head}\r\n\r\n{body}".encode()


def stream(url: str, args: argparse.Namespace, count: int, tokens: int) -> list[Reply]:
    """Sends `count` requests at once and reads their replies. Times are in seconds from the first one's sending."""
    requests, replies = [request(args, tokens) for _ in range(count)], [Reply() for _ in range(count)]
    address = urlsplit(url)
    with selectors.DefaultSelector() as selector:
        began = time.perf_counter()
        for message, reply in zip(requests, replies, strict=True):
            connection = socket.create_connection((address.hostname, address.port or 80))
            connection.sendall(message)
            selector.register(connection, selectors.EVENT_READ, (connection, reply))
        while selector.get_map():
            ready = selector.select()
            now = time.perf_counter() - began
            for key, _ in ready:
                connection, reply = key.data
                if data := connection.recv(1 << 16):
                    reply.take(data, now)
                    continue
                selector.unregister(connection)
                connection.close()
                if reply.tokens != tokens:
                    ending = reply.unread.decode(errors="replace")
                    sys.exit(f"a reply ended after {reply.tokens} of {tokens} tokens:\n{ending}")
    return replies


def row(replies: list[Reply], prompt: int) -> str:
    start, end = max(reply.marks[0][0] for reply in replies), min(reply.marks[-1][0] for reply in replies)
    seconds, tokens = 0.0, 0
    for reply in replies:
        inside = [(when, count) for when, count in reply.marks if start <= when <= end]
        if len(inside) < 2:
            sys.exit(
                f"the {len(replies)} requests never decoded together: raise --tokens, "
                "or let the server run them all at once (--max-running-requests, --max-total-tokens)"
            )
        seconds += inside[-1][0] - inside[0][0]
        tokens += inside[-1][1] - inside[0][1]
    count = len(replies)
    return f"{count}\t{1e3 * seconds / tokens:.3f}\t{tokens / count:.0f}\t{count * prompt / start:.0f}"


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not above 0")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(
        usage="%(prog)s BINARY [OPTION...] [SERVER FLAG...]",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("binary", metavar="BINARY", help="the lockstream program")
    parser.add_argument("--requests", type=positive, nargs="+", default=[1, 64], help="the counts (1 64)")
    parser.add_argument("--prompt", type=positive, default=8192, help="tokens in each prompt (8192)")
    parser.add_argument("--tokens", type=positive, default=256, help="tokens in each reply (256)")
    parser.add_argument("--temperature", type=float, default=0, help="for sampling (0, which is greedy)")
    parser.add_argument("--vocab", type=positive, default=1024, help="prompts are random ids below this (1024)")
    args, server_flags = parser.parse_known_args()

    random.seed(0)
    sys.argv[1:] = [args.binary, *server_flags]
    with server_from_arguments() as url:
        stream(url, args, 1, 1)  # Not timed: an idle card has lowered its clocks.
        print("requests\tms_per_token\tsteps\tprompt_tokens_per_s", flush=True)
        for count in args.requests:
            print(row(stream(url, args, count, args.tokens), args.prompt), flush=True)


if __name__ == "__main__":
    main()
