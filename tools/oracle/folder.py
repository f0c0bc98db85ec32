"""A checkpoint's files, laid out as the official and the NVFP4 release lay them out."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from formats import Tensors
from shapes import Config

INDEX = "model.safetensors.index.json"


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def write_tensors(path: Path, tensors: Tensors) -> None:
    save_file({name: t.contiguous().cpu() for name, t in tensors.items()}, path, {"format": "pt"})
    path.chmod(0o644)  # save_file renames a temporary file, which only its owner may read


def write_config(out: Path, cfg: Config) -> None:
    write_json(out / "config.json", dict(sorted(cfg.items())))


def nvfp4_descriptions(cfg: Config) -> tuple[Config, Config]:
    """NVIDIA's hf_quant_config.json, and the `quantization_config` that goes with it."""
    producer = {"name": "modelopt", "version": "dsv4-nvfp4-experts"}
    skipped = ["*.attn.*", "*.ffn.shared_experts.*", "head", "mtp.*"]
    layers = {
        f"layers.{i}.ffn.experts": {"quant_algo": "NVFP4", "group_size": 16} for i in range(cfg["num_hidden_layers"])
    }
    common = {
        "quant_algo": "MIXED_PRECISION",
        "kv_cache_quant_algo": None,
        "group_size": 16,
        "quantized_layers": layers,
    }
    fp4 = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": 16}
    in_config = {
        **cfg["quantization_config"],
        **common,
        "moe_quant_algo": "NVFP4",
        "producer": producer,
        "ignore": skipped,
        "config_groups": {"group_0": {"input_activations": fp4, "weights": fp4, "targets": ["Linear"]}},
    }
    return {"producer": producer, "quantization": {**common, "exclude_modules": skipped}}, in_config


def write_checkpoint(out: Path, cfg: Config, disk: Tensors, expert_format: str) -> None:
    """Writes two shards, their index and the configuration."""
    names, half = list(disk), len(disk) // 2
    shards = {"model-00001-of-00002.safetensors": names[:half], "model-00002-of-00002.safetensors": names[half:]}
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda file: write_tensors(out / file, {name: disk[name] for name in shards[file]}), shards))
    weight_map = {name: file for file, part in shards.items() for name in part}
    write_json(
        out / INDEX, {"metadata": {"total_size": sum(t.nbytes for t in disk.values())}, "weight_map": weight_map}
    )
    (out / "hf_quant_config.json").unlink(missing_ok=True)
    if expert_format == "nvfp4":
        separate, in_config = nvfp4_descriptions(cfg)
        write_json(out / "hf_quant_config.json", separate)
        cfg = {**cfg, "quantization_config": in_config}
    write_config(out, cfg)


def read_checkpoint(out: Path, device: torch.device) -> tuple[Config, Tensors]:
    disk = {}
    for file in sorted(set(json.loads((out / INDEX).read_text())["weight_map"].values())):
        disk.update(load_file(out / file, str(device)))
    return json.loads((out / "config.json").read_text()), disk
