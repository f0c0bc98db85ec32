"""transformers' DeepSeek-V4 model on the exactly dequantised values of a checkpoint."""

import copy
import re
from dataclasses import dataclass
from typing import SupportsInt

import torch
from torch import Tensor
from transformers import DeepseekV4Config, DeepseekV4ForCausalLM
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4RotaryEmbedding

from formats import SCALE_SUFFIXES, Tensors, dequantise
from shapes import Config

EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}
RENAMES = [  # applied in order: official name -> transformers name
    (r"^embed\.", "embed_tokens."),
    (r"^hc_head_", "hc_head.hc_"),
    (r"hc_(attn|ffn)_", r"\1_hc."),
    (r"\.attn_norm\.", ".input_layernorm."),
    (r"\.ffn_norm\.", ".post_attention_layernorm."),
    (r"\.attn\.", ".self_attn."),
    (r"\.ffn\.", ".mlp."),
    (r"attn_sink$", "sinks"),
    (r"indexer\.(compressor\.)?", "compressor.indexer."),
    (r"weights_proj", "scorer.weights_proj"),
    (r"\.norm\.", ".kv_norm."),
    (r"\.q_norm\.", ".q_a_norm."),
    (r"\.ape$", ".position_bias"),
    (r"\.w(q_a|q_b|o_a|o_b|kv|gate)\.", r".\1_proj."),
    (r"gate\.bias$", "gate.e_score_correction_bias"),
    (r"\.w1\.", ".gate_proj."),
    (r"\.w2\.", ".down_proj."),
    (r"\.w3\.", ".up_proj."),
    (r"^(?!head\.)", "model."),
    (r"^head\.", "lm_head."),
]


@dataclass
class PackedExperts:
    """Stands in for a layer's stack of expert matrices, and dequantises one expert when the model indexes it.

    At the real width the stacks would take 26 GB a layer in float32.
    """

    disk: Tensors
    layer: int
    matrices: tuple[str, ...]
    dtype: torch.dtype

    def __getitem__(self, expert: SupportsInt) -> Tensor:
        prefix = f"layers.{self.layer}.ffn.experts.{int(expert)}."
        return torch.cat([dequantise(self.disk, f"{prefix}{w}.weight") for w in self.matrices]).to(self.dtype)


def dense_state(disk: Tensors, dtype: torch.dtype) -> Tensors:
    """All but the routed experts and the MTP layer, under the names and in the types that transformers gives them."""
    state = {}
    for name in disk:
        if name.startswith("mtp.") or ".experts." in name or name.endswith(SCALE_SUFFIXES):
            continue
        t = dequantise(disk, name)
        for pattern, replacement in RENAMES:
            name = re.sub(pattern, replacement, name)
        wide = any(part in name for part in DeepseekV4ForCausalLM._keep_in_fp32_modules_strict)
        state[name] = t.to(dtype) if t.is_floating_point() and not wide else t
    return state


def build_model(cfg: Config, disk: Tensors, dtype: torch.dtype = torch.float32) -> DeepseekV4ForCausalLM:
    """The model, on the device that holds `disk`. Raises if a dense tensor is missing, extra or mis-shaped."""
    plain = {k: v for k, v in cfg.items() if k not in ("quantization_config", "torch_dtype")}
    config = DeepseekV4Config(**copy.deepcopy(plain), **EAGER)
    with torch.device("meta"):
        model = DeepseekV4ForCausalLM(config)
    for i, layer in enumerate(model.model.layers):
        experts = layer.mlp.experts
        del experts.gate_up_proj, experts.down_proj
        experts.gate_up_proj = PackedExperts(disk, i, ("w1", "w3"), dtype)
        experts.down_proj = PackedExperts(disk, i, ("w2",), dtype)
    model.load_state_dict(dense_state(disk, dtype), assign=True)
    # The RoPE frequencies are not in the state. Made on the CPU, they have the same bits for every device.
    with torch.device("cpu"):
        rotary = DeepseekV4RotaryEmbedding(config).to(disk["embed.weight"].device)
    for module in list(model.modules()):
        if hasattr(module, "rotary_emb"):
            module.rotary_emb = rotary
    return model.eval()


def logits_of(model: DeepseekV4ForCausalLM, tokens: Tensor) -> Tensor:
    return model(tokens[None], use_cache=False).logits[0].float()
