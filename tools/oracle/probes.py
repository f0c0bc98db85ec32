"""Values taken from inside the model while it runs."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DeepseekV4ForCausalLM

from expected import kept_positions
from formats import Tensors, nvfp4_global_scale
from reference import logits_of
from shapes import Config

Inputs = tuple[Tensor, ...]
# Takes a module, its positional inputs and its result, and names the values to keep.
Probe = Callable[[nn.Module, Inputs, Any], Tensors]


def observe(model: DeepseekV4ForCausalLM, tokens: Tensor, probes: list[tuple[str, nn.Module, Probe]]) -> Tensors:
    """Runs one sequence. Returns what each probe found at its module, with the probe's prefix before each name."""
    found = {}

    def hook(prefix: str, probe: Probe, module: nn.Module, inputs: Inputs, result: object) -> None:
        found.update({prefix + name: t for name, t in probe(module, inputs, result).items()})

    with contextlib.ExitStack() as hooks:
        for prefix, module, probe in probes:
            hooks.enter_context(module.register_forward_hook(functools.partial(hook, prefix, probe)))
        logits_of(model, tokens)
    return found


def gap(scores: Tensor, k: int) -> Tensor:
    """The last chosen score minus the first rejected; infinity if none is rejected."""
    top = F.pad(scores, (0, k + 1), value=-math.inf).topk(k + 1).values
    return (top[:, k - 1] - top[:, k]).nan_to_num(nan=math.inf, posinf=math.inf)


def routing(gate: nn.Module, _: Inputs, result: tuple[Tensor, Tensor, Tensor]) -> Tensors:
    logits, weights, chosen = result
    ids, order = chosen.sort(-1)
    found = {"expert_ids": ids.int(), "expert_weights": weights.gather(1, order)}
    if hasattr(gate, "e_score_correction_bias"):
        found["expert_gap"] = gap(gate.score_fn(logits) + gate.e_score_correction_bias, gate.top_k)
    return found


def trace(model: DeepseekV4ForCausalLM, cfg: Config, tokens: Tensor) -> tuple[Tensors, Tensor]:
    """The `trace.*` tensors of one sequence, and its streams after the last layer."""
    at = kept_positions(tokens)

    def first_entries(compressor: nn.Module, _: Inputs, result: tuple[Tensor, Tensor]) -> Tensors:
        return {"compressed": result[0][0, 0, : min(8, len(tokens) // compressor.compress_rate)]}

    def index_scores(_: nn.Module, inputs: Inputs, scores: Tensor) -> Tensors:
        complete = torch.arange(1, len(tokens) + 1, device=tokens.device)[:, None] // 4
        scores = scores[0].masked_fill(torch.arange(scores.shape[-1], device=tokens.device) >= complete, -math.inf)
        return {"index_scores": scores[at], "index_gap": gap(scores, cfg["index_topk"]), "index_keys": inputs[1][0, :8]}

    probes: list[tuple[str, nn.Module, Probe]] = [("", model.model.layers[-1], lambda m, i, r: {"last": r[0]})]
    for n, layer in enumerate(model.model.layers):
        p, compressor = f"trace.layers.{n}.", layer.self_attn.compressor
        probes += [
            (p, layer, lambda m, i, r: {"streams": r[0, at]}),
            (p, layer.input_layernorm, lambda m, i, r: {"attn_in": r[0, at]}),
            (p, layer.self_attn, lambda m, i, r: {"attn_out": r[0][0, at]}),
            (p, layer.post_attention_layernorm, lambda m, i, r: {"ffn_in": r[0, at]}),
            (p, layer.mlp, lambda m, i, r: {"ffn_out": r[0, at]}),
            (p, layer.mlp.gate, routing),
        ]
        if compressor:
            probes.append((p, compressor, first_entries))
        if compressor and compressor.indexer:
            probes.append((p, compressor.indexer, lambda m, i, r: {"index_topk": r[0].int()}))
            probes.append((p, compressor.indexer.scorer, index_scores))
    found = observe(model, tokens, probes)
    streams = found.pop("last")
    return {"trace.tokens": tokens.int(), "trace.positions": at.int(), **found}, streams


def calibrate_input_scales(model: DeepseekV4ForCausalLM, tokens: Tensor) -> Tensors:
    """NVFP4 activation scales, from the largest input that each expert matrix sees."""

    def scales(experts: nn.Module, inputs: Inputs, _: Tensor) -> Tensors:
        rows, chosen = inputs[:2]
        found = {}
        for e in range(experts.num_experts):
            routed = (chosen == e).any(-1)
            x = rows[routed] if routed.any() else rows
            inner = experts._apply_gate(x @ experts.gate_up_proj[e].T)
            for w, value in (("w1", x), ("w3", x), ("w2", inner)):
                found[f"{e}.{w}.input_scale"] = nvfp4_global_scale(value.abs().max())
        return found

    layers = enumerate(model.model.layers)
    return observe(model, tokens, [(f"layers.{n}.ffn.experts.", layer.mlp.experts, scales) for n, layer in layers])
