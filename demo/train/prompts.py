"""The demo's tokenizer, and conversations as token ids, rendered by deepseek-recipe."""

import itertools
import random
from collections import Counter

import deepseek_recipe as recipe
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from dialogue import TOOLS, Dialogue, Json

SPECIAL = [
    "<｜begin▁of▁sentence｜>",
    "<｜end▁of▁sentence｜>",
    "<｜User｜>",
    "<｜Assistant｜>",
    "<think>",
    "</think>",
    "｜DSML｜",
    "<｜latest_reminder｜>",
]
EOS, ASSISTANT, THINK, THINK_END = 1, 3, 4, 5
VOCABULARY = 1024
OPTIONS = recipe.ConversionOptions().with_model_alias("demo", recipe.ModelVersion.DeepseekV4Pro)


def conversation(request: Json) -> recipe.Conversation:
    return recipe.ChatCompletionRequest({"model": "demo", **request}).convert(OPTIONS).conversation


def request_of(dialogue: Dialogue, messages: list[Json], thinking: bool, effort: str = "low") -> Json:
    mode = (
        {"thinking": {"type": "enabled"}, "reasoning_effort": effort}
        if thinking
        else {"thinking": {"type": "disabled"}}
    )
    return {"messages": messages, **({"tools": dialogue.tools} if dialogue.tools else {}), **mode}


def random_dialogue(rng: random.Random) -> Dialogue:
    names = rng.sample(list(TOOLS), rng.choice([1, 1, 2, 3, 4]))
    names += rng.choices([[], ["search"], ["edit_file"], ["get_time"]], [5, 1, 1, 1])[0]
    rng.shuffle(names)
    return Dialogue(rng, names if rng.random() < 0.8 else [], rng.choice([0, 0, 0.5, 1]))


def make_tokenizer() -> Tokenizer:
    """Bytes plus the commonest whole words. Nothing is merged, so a text has the same tokens wherever it stands."""
    splitter = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(r" ?[a-z]+|[A-Z][a-z]*|[\s\S]"), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    rng, counts = random.Random(0), Counter[str]()
    for _ in range(2000):
        dialogue = random_dialogue(rng)
        for _ in range(12):
            dialogue.add()
        request = request_of(dialogue, dialogue.messages, True, rng.choice(["low", "high", "max"]))
        text = recipe.DeepseekV4Encoding().render_conversation(conversation(request)).prompt
        for token in SPECIAL:
            text = text.replace(token, "\n")
        counts.update(word for word, _ in splitter.pre_tokenize_str(text) if len(word) > 1 and word[-1].isascii())
    tokens = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens += [word for word, _ in counts.most_common(VOCABULARY - len(tokens))]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [], ignore_merges=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoders.ByteLevel()
    # As in the real tokenizer, only BOS and EOS count as special, so decoding keeps the other markers.
    tokenizer.add_special_tokens(SPECIAL[:2])
    tokenizer.add_tokens([AddedToken(token, special=False) for token in SPECIAL[2:]])
    return tokenizer


class Prompts:
    def __init__(self, tokenizer_file: str) -> None:
        self.tokenizer = Tokenizer.from_file(tokenizer_file)
        self.encoding = recipe.DeepseekV4Encoding().with_tokenizer(recipe.Tokenizer.from_file(tokenizer_file))

    def encode(self, request: Json) -> list[int]:
        return self.encoding.encode(conversation(request))

    def split_last(self, request: Json) -> tuple[list[int], list[int]]:
        """The prompt for the last message, which is the assistant's, and that reply's ids."""
        *history, last = request["messages"]
        prompt = self.encode({**request, "messages": history})
        if "tools" in request:
            results = [
                {"role": "tool", "tool_call_id": call["id"], "content": ""} for call in last.get("tool_calls", [])
            ]
            rest = self.encode({**request, "messages": [*history, last, *results]})[len(prompt) :]
            return prompt, rest[: rest.index(EOS) + 1]
        # Without tools the encoding drops reasoning from the history, so it cannot render this reply.
        thought = (
            [*self.tokenizer.encode(last["reasoning_content"]).ids, THINK_END] if "reasoning_content" in last else []
        )
        return prompt, [*thought, *self.tokenizer.encode(last["content"]).ids, EOS]

    def sample(self, rng: random.Random, length: int) -> tuple[list[int], list[bool], list[int]]:
        """A conversation padded or cut to `length`; which tokens the assistant wrote; and each file name's part."""
        drill = length < 600  # short rows practise recall alone
        dialogue = Dialogue(rng, [], 0) if drill else random_dialogue(rng)
        budget = 1.2 * length if drill else rng.choices([0, length], [1, 19])[0] - (400 if dialogue.tools else 0)
        dialogue.add(dialogue.tell if drill else None)
        while sum(len(m["content"]) // 2 + 45 * len(m.get("tool_calls", [])) + 4 for m in dialogue.messages) < budget:
            dialogue.add(dialogue.where if drill and rng.random() < 0.8 else None)
        effort = rng.choice(["low", "low", "low", "high", "max"])
        request = request_of(dialogue, dialogue.messages, "reasoning_content" in dialogue.messages[-1], effort)
        if rng.random() < 0.05:
            schema = {"type": "object", "properties": {dialogue.word(): {"type": "string"}}}
            request["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
        prompt, reply = self.split_last(request)
        ids, written, inside = (prompt + reply + [EOS] * length)[:length], [], False
        for i, token in enumerate(ids):
            inside = inside or (i >= 2 and ids[i - 2] == ASSISTANT)
            written.append(inside and (ids[i - 1], token) != (THINK, THINK_END))  # reasoning that a client left out
            inside = inside and token != EOS
        owners = {
            tuple(self.tokenizer.encode(path).ids[1:3]): self.tokenizer.encode(" " + part).ids[0]
            for part, path in dialogue.notes.items()
        }
        return ids, written, [owners.get(pair, 0) for pair in itertools.pairwise([0, *ids])]
