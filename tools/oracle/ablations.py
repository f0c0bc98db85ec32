"""Models with one plausible implementation mistake each, to show that the expected logits would catch it."""

import contextlib
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as hf

from formats import Tensors
from shapes import Config

Patch = contextlib.AbstractContextManager[Any]
Results = tuple[Tensor, ...]


class Ablation(NamedTuple):
    name: str
    cfg: Config
    disk: Tensors
    patch: Patch = contextlib.nullcontext()  # to hold while the model runs


def ablations(cfg: Config, disk: Tensors) -> Iterator[Ablation]:
    for name, values in wrong_settings(cfg).items():
        yield Ablation(name, {**cfg, **values}, disk)
    for name, (pattern, change) in WRONG_WEIGHTS.items():
        yield Ablation(name, cfg, {k: change(t) if re.search(pattern, k) else t for k, t in disk.items()})
    for name, patch in wrong_code(cfg).items():
        yield Ablation(name, cfg, disk, patch)


def wrong_settings(cfg: Config) -> dict[str, Config]:
    yarn = cfg["rope_scaling"]
    magnitude = 1 + 0.1 * math.log(yarn["factor"])
    return {
        "no top-k (all C4 entries attended)": {"index_topk": 1 << 20},
        "window of 127": {"sliding_window": 127},
        "no YaRN": {"rope_scaling": None},
        "YaRN magnitude factor applied": {"rope_scaling": {**yarn, "attention_factor": magnitude}},
        "theta 10000 in compressed layers": {"compress_rope_theta": cfg["rope_theta"]},
        "theta 160000 in window layers": {"rope_theta": cfg["compress_rope_theta"]},
        "1 Sinkhorn iteration": {"hc_sinkhorn_iters": 1},
        "no SwiGLU clamp": {"swiglu_limit": 1e9},
        "no routed scaling": {"routed_scaling_factor": 1.0},
        "sigmoid router": {"scoring_func": "sigmoid"},
    }


def hide_previous_group(ape: Tensor) -> Tensor:
    if len(ape) != 4:
        return ape
    previous, own = ape.chunk(2, 1)
    return torch.cat([torch.full_like(previous, -1e4), own], 1)


def swap_nibbles(packed: Tensor) -> Tensor:
    byte = packed.view(torch.uint8)
    return (byte >> 4 | byte << 4).view(packed.dtype)


# A pattern of tensor names, and what happens to those tensors.
WRONG_WEIGHTS: dict[str, tuple[str, Callable[[Tensor], Tensor]]] = {
    "no attention sink": ("attn_sink", lambda t: t - 1e4),
    "no C4 position bias": (r"attn\.compressor\.ape", lambda t: t * (len(t) != 4)),
    "no C128 position bias": (r"attn\.compressor\.ape", lambda t: t * (len(t) == 4)),
    "no indexer position bias": (r"indexer\.compressor\.ape", torch.zeros_like),
    "no C4 overlap": (r"\.ape", hide_previous_group),
    "no router bias": (r"gate\.bias", torch.zeros_like),
    "wrong hash table row": ("tid2eid", lambda t: t.roll(1, 0)),
    "no shared expert": (r"shared_experts\.w2\.weight", torch.zeros_like),
    "constant final stream weights": ("^hc_head_fn", torch.zeros_like),
    "FP4 nibbles swapped": (r"\.experts\..*\.weight$", swap_nibbles),
}


def after(cls: type[nn.Module], change: Callable[[nn.Module, Results], Results]) -> Patch:
    """Passes what a class of module returns through `change`."""
    original = cls.forward
    return mock.patch.object(cls, "forward", lambda m, *args, **kwargs: change(m, original(m, *args, **kwargs)))


def wrong_code(cfg: Config) -> dict[str, Patch]:
    rope, pool = hf.apply_rotary_pos_emb, hf.compress_kv

    def skip_inverse(x: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> Tensor:
        return x if unsqueeze_dim == 2 and x.shape[-1] == cfg["head_dim"] else rope(x, cos, sin, unsqueeze_dim)

    def rotate_at_group_end(kv: Tensor, gate: Tensor, bias: Tensor, *args: object, **kwargs: object) -> Results:
        pooled, positions, *rest = pool(kv, gate, bias, *args, **kwargs)
        return (pooled, positions + len(bias) - 1, *rest)

    return {
        "no inverse RoPE on the output": mock.patch.object(hf, "apply_rotary_pos_emb", skip_inverse),
        "entries rotated at the group's last position": mock.patch.object(hf, "compress_kv", rotate_at_group_end),
        "no C128 entries": after(hf.DeepseekV4Compressor, lambda m, r: (r[0], r[1] & (m.compress_rate == 4))),
        "stream mixing transposed": after(hf.DeepseekV4HyperConnection, lambda m, r: (r[0], r[1].mT, r[2])),
    }
