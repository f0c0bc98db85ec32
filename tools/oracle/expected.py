"""The logits that expected.safetensors holds."""

import re

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DeepseekV4ForCausalLM

from formats import Tensors, dequantise
from reference import build_model, logits_of
from shapes import Config

GREEDY_STEPS = 8
# The real model's top-512 drops entries from position 2051 on. The stride visits every place in a group of four.
PAST_REAL_TOPK = range(2051, 2300, 3)


def kept_positions(tokens: Tensor) -> Tensor:
    """Both ends of a sequence, the edges of its windows, and a sample of the rest."""
    length = len(tokens)
    edges = {p + o for p in range(128, length + 3, 128) for o in (-2, -1, 0, 1, 2, 3)}
    keep = {*range(9), *edges, *range(length - 4, length), *range(0, length, 13), *PAST_REAL_TOPK}
    return torch.tensor(sorted(p for p in keep if 0 <= p < length), device=tokens.device)


def greedy_logits(model: DeepseekV4ForCausalLM, tokens: Tensor) -> Tensor:
    """Decodes through the cache. Returns the logits that chose each new token."""
    step, cache, rows = tokens, None, []
    for _ in range(GREEDY_STEPS):
        out = model(step[None], cache=cache, use_cache=True)
        cache = out.cache
        rows.append(out.logits[0, -1])
        step = rows[-1].argmax()[None]
    return torch.stack(rows)


def sequence_outputs(model: DeepseekV4ForCausalLM, tokens: Tensor) -> Tensors:
    """The `seqN.*` tensors of one sequence."""
    p, at, rows = f"seq{len(tokens)}.", kept_positions(tokens), greedy_logits(model, tokens)
    return {
        p + "tokens": tokens.int(),
        p + "positions": at.int(),
        p + "logits": logits_of(model, tokens)[at],
        p + "greedy_tokens": rows.argmax(-1).int(),
        p + "greedy_logits": rows,
    }


def mtp_outputs(cfg: Config, disk: Tensors, streams: Tensor, tokens: Tensor) -> Tensors:
    """The `mtp.*` tensors. transformers has no MTP layer: it runs as a one-layer model with replaced input streams."""

    def project(x: Tensor, which: str) -> Tensor:
        x = F.rms_norm(x, x.shape[-1:], dequantise(disk, f"mtp.0.{which}norm.weight"), cfg["rms_norm_eps"])
        return x @ dequantise(disk, f"mtp.0.{which}_proj.weight").T

    following = tokens[1:]
    entry = project(disk["embed.weight"][following].float(), "e")[:, None] + project(streams[:-1], "h")
    own = {k: disk[k] for k in ("embed.weight", "head.weight")}
    for name, t in disk.items():
        rest = name.removeprefix("mtp.0.")
        if rest != name and not re.match(r"[eh](_proj|norm)\.", rest):
            own[rest if rest.startswith(("hc_head", "norm.")) else "layers.0." + rest] = t
    model = build_model({**cfg, "num_hidden_layers": 1, "num_hash_layers": 0, "compress_ratios": [0]}, own)
    model.model.layers[0].register_forward_pre_hook(lambda _, args: (entry[None], *args[1:]))
    at = kept_positions(following)
    return {"mtp.positions": at.int(), "mtp.logits": logits_of(model, following)[at]}
