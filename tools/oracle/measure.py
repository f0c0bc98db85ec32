"""How far other runs of a written checkpoint are from its expected logits."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import DeepseekV4ForCausalLM, FineGrainedFP8Config

from ablations import ablations
from expected import GREEDY_STEPS, kept_positions
from folder import read_checkpoint
from formats import Tensors
from reference import EAGER, build_model, logits_of
from shapes import Config

Distance = dict[str, float]


def distance(got: Tensor, want: Tensor) -> Distance:
    """Per-position error |got - want| / |want| (L2 over the vocabulary), summarised."""
    rel = (got - want).norm(dim=-1) / want.norm(dim=-1)
    figures = {
        "median": rel.median(),
        "p90": rel.quantile(0.9),
        "max": rel.max(),
        "max_abs": (got - want).abs().max(),
        "same_argmax": (got.argmax(-1) == want.argmax(-1)).float().mean(),
    }
    return {k: float(f"{v.item():.3g}") for k, v in figures.items()}


class Yardstick:
    """The expected logits in the folder `out`. `sequences` ascend in length."""

    def __init__(self, out: Path, sequences: list[Tensor]) -> None:
        self.out, self.sequences, self.device = out, sequences, sequences[0].device
        self.saved = load_file(out / "expected.safetensors", str(self.device))

    def of(self, tokens: Tensor, name: str) -> Tensor:
        return self.saved[f"seq{len(tokens)}.{name}"]

    def against(self, model: DeepseekV4ForCausalLM, sequences: list[Tensor]) -> Distance:
        got = torch.cat([logits_of(model, s)[kept_positions(s)] for s in sequences])
        return distance(got, torch.cat([self.of(s, "logits") for s in sequences]))

    def logit_rms(self) -> float:
        return round(self.of(self.sequences[-1], "logits").square().mean().sqrt().item(), 3)

    def checks(self, model: DeepseekV4ForCausalLM, expert_format: str) -> dict[str, Distance]:
        """Other ways to the same float32 logits."""
        stepped = torch.cat([self.of(s, "greedy_logits") for s in self.sequences])
        continued = [torch.cat([s, self.of(s, "greedy_tokens")[:-1]]) for s in self.sequences]
        whole = torch.cat([logits_of(model, s)[-GREEDY_STEPS:] for s in continued])
        checks = {
            "cached decode against one pass": distance(stepped, whole),
            "folder read back": self.against(build_model(*read_checkpoint(self.out, self.device)), self.sequences),
        }
        if expert_format == "mxfp4":  # transformers has no reader for the NVFP4 layout
            loaded = DeepseekV4ForCausalLM.from_pretrained(
                self.out, dtype=torch.float32, quantization_config=FineGrainedFP8Config(dequantize=True), **EAGER
            )
            checks["folder loaded by transformers"] = self.against(loaded.to(self.device), self.sequences)
        return checks

    def bfloat16(self, cfg: Config, disk: Tensors) -> dict[str, Distance]:
        model = build_model(cfg, disk, torch.bfloat16)
        return {
            "all sequences": self.against(model, self.sequences),
            "longest sequence": self.against(model, self.sequences[-1:]),
        }

    def mistakes(self, cfg: Config, disk: Tensors) -> dict[str, Distance]:
        costs = {}
        for ablation in ablations(cfg, disk):
            model = build_model(ablation.cfg, ablation.disk)
            with ablation.patch:
                costs[ablation.name] = self.against(model, self.sequences[-1:])
        return costs
