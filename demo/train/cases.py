"""Prints chat requests, one JSON object a line, each with the reply that transformers gives in float32."""

import argparse
import json
import random
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import PreTrainedModel

from dialogue import TOOLS, Dialogue, Json
from prompts import EOS, Prompts, request_of
from reference import build_model

KINDS = ["greet", "where", "weather", "command", "tests", "say", "stray", "result"]
MAX_TOKENS = 200


def draw(rng: random.Random, prompts: Prompts, kind: str, length: int) -> Json:
    """A conversation of at least `length` tokens that ends with the right reply to a request of this kind."""
    names = list(TOOLS) if kind in ("weather", "command", "tests") else ["read_file", "get_weather"]
    plain = kind in ("greet", "where", "say", "stray") and rng.random() < 0.6
    thinking = rng.random() < 0.3
    dialogue = Dialogue(rng, [] if plain else names, thinking)
    if kind in ("where", "open", "result"):
        dialogue.add(dialogue.tell)
    while length and len(prompts.encode(request_of(dialogue, dialogue.messages, thinking))) < length:
        dialogue.add()
    dialogue.add(getattr(dialogue, "open" if kind == "result" else kind))
    messages = dialogue.messages
    if kind != "result":
        messages = messages[: max(i for i, m in enumerate(messages) if m["role"] == "user") + 2]
    return request_of(dialogue, messages, thinking)


@torch.no_grad()
def greedy(model: PreTrainedModel, prompt: list[int]) -> tuple[list[int], float]:
    """The reply, and the smallest lead that a chosen logit had over the next."""
    step, cache, margin = prompt, None, float("inf")
    reply: list[int] = []
    while len(reply) < MAX_TOKENS and reply[-1:] != [EOS]:
        out = model(torch.tensor([step]), cache=cache, use_cache=True)
        best = out.logits[0, -1].topk(2)
        step, cache = best.indices[:1].tolist(), out.cache
        reply, margin = reply + step, min(margin, float(best.values[0] - best.values[1]))
    return reply, margin


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--short", type=int, default=32, help="cases of every kind, with little history")
    parser.add_argument("--long", type=int, default=32, help="calls whose path must be recalled from a long history")
    parser.add_argument("--lengths", type=int, nargs=2, default=[800, 2000], help="of the long cases")
    args = parser.parse_args()
    config = json.loads((args.checkpoint / "config.json").read_text())
    model = build_model(config, load_file(args.checkpoint / "model.safetensors"))
    prompts, rng = Prompts(str(args.checkpoint / "tokenizer.json")), random.Random(args.seed)
    wanted = [(KINDS[i % len(KINDS)], 0) for i in range(args.short)]
    wanted += [("open", rng.randint(*args.lengths)) for _ in range(args.long)]
    right = 0
    for kind, length in wanted:
        request = draw(rng, prompts, kind, length)
        prompt, expected = prompts.split_last(request)
        reply, margin = greedy(model, prompt)
        *history, message = request["messages"]
        right += reply == expected
        print(
            json.dumps(
                {
                    "kind": kind,
                    "request": {**request, "messages": history, "temperature": 0, "max_tokens": MAX_TOKENS},
                    "prompt_ids": prompt,
                    "output_ids": reply,
                    "output_text": prompts.tokenizer.decode(reply),
                    "margin": round(margin, 2),
                    "right_message": message,
                    "is_right": reply == expected,
                },
                ensure_ascii=False,
                separators=(",", ":"),
            )
        )
    print(f"{right} of {len(wanted)} replies are right", file=sys.stderr)


if __name__ == "__main__":
    main()
