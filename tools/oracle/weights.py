"""Random weights under the official tensor names. The order of the draws fixes what a seed gives."""

import math

import torch
from torch import Tensor

import formats
from formats import Tensors
from shapes import Config


def draw_checkpoint(cfg: Config, expert_format: str, rng: torch.Generator) -> Tensors:
    """Every tensor but NVFP4's `input_scale`, as it is stored, on the generator's device."""
    draw = Drawer(cfg, rng)
    d, vocab = cfg["hidden_size"], cfg["vocab_size"]
    draw.disk["embed.weight"] = draw.normal(vocab, d).bfloat16()
    for i in range(cfg["num_hidden_layers"]):
        draw.layer(f"layers.{i}.", cfg["compress_ratios"][i], i < cfg["num_hash_layers"], expert_format)
    draw.exit("")
    draw.bf16("head", vocab, d, gain=2)
    if cfg["num_nextn_predict_layers"]:
        draw.layer("mtp.0.", 0, False, "mxfp4")  # MXFP4 in the real NVFP4 checkpoint too
        for x in "eh":
            draw.fp8(f"mtp.0.{x}_proj", d, d, gain=0.7)
            draw.norm(f"mtp.0.{x}norm", d)
        draw.exit("mtp.0.")
    return draw.disk


class Drawer:
    """Adds tensors to `disk`. Gains are chosen so that each feature carries weight in the logits."""

    def __init__(self, cfg: Config, rng: torch.Generator) -> None:
        self.cfg, self.rng, self.device = cfg, rng, rng.device
        self.disk: Tensors = {}

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(*shape, generator=self.rng, device=self.device)

    def uniform(self, lo: float, hi: float, *shape: int) -> Tensor:
        return lo + (hi - lo) * torch.rand(*shape, generator=self.rng, device=self.device)

    def scattered(self, lo: float, hi: float, count: int) -> Tensor:
        """Values that cover the range about evenly, in random order."""
        order = torch.randperm(count, generator=self.rng, device=self.device)
        return torch.linspace(lo, hi, count, device=self.device)[order] + 0.3 * self.normal(count)

    def matrix(self, rows: int, cols: int, gain: float) -> Tensor:
        return self.normal(rows, cols) * gain / math.sqrt(cols)

    def uneven_matrix(self, rows: int, cols: int, gain: float) -> Tensor:
        """Each run of 16 values has a gain of its own, so that FP4 block scales differ."""
        return self.matrix(rows, cols, gain) * formats.spread(self.uniform(0.4, 1.5, rows, cols // 16), 1, 16)

    def bf16(self, stem: str, rows: int, cols: int, gain: float = 1.0) -> None:
        self.disk[stem + ".weight"] = self.matrix(rows, cols, gain).bfloat16()

    def norm(self, stem: str, size: int, gain: float = 1.0, rope_gain: float = 1.0) -> None:
        w = self.uniform(0.6, 1.4, size) * gain
        w[-self.cfg["qk_rope_head_dim"] :] *= rope_gain
        self.disk[stem + ".weight"] = w.bfloat16()

    def fp8(self, stem: str, rows: int, cols: int, gain: float = 1.0) -> None:
        w = self.matrix(rows, cols, gain)
        # Random headroom makes neighbouring scales differ, so a misread scale shows.
        self.disk |= formats.fp8(stem, w, headroom=self.uniform(0, 4, rows // 128, cols // 128).floor())

    def fp4(self, matrices: Tensors, expert_format: str) -> None:
        """Stores matrices that would share one NVFP4 global scale (w1 with w3; w2 alone)."""
        if expert_format == "nvfp4":
            self.disk |= formats.nvfp4(matrices)
        else:
            for stem, w in matrices.items():
                self.disk |= formats.mxfp4(stem, w)

    def layer(self, p: str, ratio: int, hashed: bool, expert_format: str) -> None:
        self.hyper_connection(p, "attn")
        self.hyper_connection(p, "ffn")
        self.attention(p + "attn.", ratio)
        self.moe(p + "ffn.", hashed, expert_format)

    def hyper_connection(self, p: str, part: str) -> None:
        d, n = self.cfg["hidden_size"], self.cfg["hc_mult"]
        self.disk[f"{p}hc_{part}_fn"] = self.matrix(n * (n + 2), n * d, 1)
        # Mixing leans towards a rotation of the streams: they stay distinct, and the matrix
        # is far from its transpose. Uneven output gates make them differ in the first place.
        mixing = 4 * torch.eye(n, device=self.device).roll(1, 1).flatten() + self.normal(n * n)
        gates = self.scattered(-3, 2, n)
        self.disk[f"{p}hc_{part}_base"] = torch.cat([self.normal(n), gates, mixing])
        self.disk[f"{p}hc_{part}_scale"] = self.uniform(0.3, 0.9, 3)
        self.norm(f"{p}{part}_norm", d)

    def attention(self, p: str, ratio: int) -> None:
        c = self.cfg
        d, heads, dh = c["hidden_size"], c["num_attention_heads"], c["head_dim"]
        rq, groups, ro = c["q_lora_rank"], c["o_groups"], c["o_lora_rank"]
        self.fp8(p + "wq_a", rq, d, gain=2)
        self.norm(p + "q_norm", rq)
        self.fp8(p + "wq_b", heads * dh, rq, gain=0.5)
        self.fp8(p + "wkv", dh, d, gain=2)
        self.norm(p + "kv_norm", dh, rope_gain=2)
        # From sinks that matter with one key to sinks that matter with a full window.
        self.disk[p + "attn_sink"] = self.scattered(-1, 6, heads)
        self.fp8(p + "wo_a", groups * ro, heads * dh // groups, gain=2 if ratio == 0 else 1.5)
        self.fp8(p + "wo_b", d, groups * ro)
        if ratio:
            # C128 entries are few beside the 128 window keys, so they get larger norms.
            self.compressor(p + "compressor.", ratio, dh, gain=1.1 if ratio == 4 else 2)
        if ratio == 4:
            self.compressor(p + "indexer.compressor.", 4, c["index_head_dim"], gain=1)
            self.fp8(p + "indexer.wq_b", c["index_n_heads"] * c["index_head_dim"], rq)
            self.bf16(p + "indexer.weights_proj", c["index_n_heads"], d)

    def compressor(self, p: str, ratio: int, width: int, gain: float) -> None:
        cols, d = width * (2 if ratio == 4 else 1), self.cfg["hidden_size"]
        self.bf16(p + "wkv", cols, d)
        self.bf16(p + "wgate", cols, d)
        self.disk[p + "ape"] = self.normal(ratio, cols) * 1.5
        self.norm(p + "norm", width, gain, rope_gain=2)

    def moe(self, p: str, hashed: bool, expert_format: str) -> None:
        c = self.cfg
        d, experts, inner = c["hidden_size"], c["n_routed_experts"], c["moe_intermediate_size"]
        self.bf16(p + "gate", experts, d, gain=2)
        if hashed:
            order = self.uniform(0, 1, c["vocab_size"], experts).argsort(-1)
            self.disk[p + "gate.tid2eid"] = order[:, : c["num_experts_per_tok"]].contiguous()
        else:
            self.disk[p + "gate.bias"] = 0.3 * self.normal(experts)
        up, down = 6.0, 0.025  # pre-activations of deviation 6 often reach the clamp at 10
        self.fp8(p + "shared_experts.w1", inner, d, up)
        self.fp8(p + "shared_experts.w3", inner, d, up)
        self.fp8(p + "shared_experts.w2", d, inner, down)
        for e in range(experts):
            x = f"{p}experts.{e}."
            self.fp4({x + w: self.uneven_matrix(inner, d, up) for w in ("w1", "w3")}, expert_format)
            self.fp4({x + "w2": self.uneven_matrix(d, inner, down)}, expert_format)

    def exit(self, p: str) -> None:
        d, n = self.cfg["hidden_size"], self.cfg["hc_mult"]
        self.disk[p + "hc_head_fn"] = self.matrix(n, n * d, 1)
        self.disk[p + "hc_head_base"] = self.normal(n)
        self.disk[p + "hc_head_scale"] = self.uniform(1.5, 2.5, 1)
        self.norm(p + "norm", d)
