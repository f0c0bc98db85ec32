#!/usr/bin/env python3
"""Builds a random DeepSeek-V4 checkpoint and the outputs that transformers gives for it.

Weights are drawn under the official tensor names and stored in the official formats. The
expected outputs come from transformers (float32, eager) run on the exactly dequantised
values. The folder is then read back and must give the same logits. report.json records those
checks, the distance of a bfloat16 run, and the effect of breaking one feature at a time.
"""

import argparse
import contextlib
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from torch import Tensor

import shapes
from expected import mtp_outputs, sequence_outputs
from folder import write_checkpoint, write_json, write_tensors
from formats import Tensors
from measure import Yardstick
from probes import calibrate_input_scales, trace
from reference import build_model
from shapes import Config
from weights import draw_checkpoint

F32_TOLERANCE = 1e-4


def parse_arguments() -> tuple[argparse.Namespace, Config]:
    ap = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    ap.add_argument("--out", type=Path, required=True)
    ap.add_argument("--seed", type=int, default=1)
    ap.add_argument("--experts", choices=["mxfp4", "nvfp4"], default="mxfp4")
    ap.add_argument("--shape", choices=sorted(shapes.SHAPES), default="a")
    ap.add_argument("--set", action="append", default=[], metavar="KEY=JSON", help="override a config value")
    ap.add_argument("--lengths", type=int, nargs="+", help="of the sequences; the longest one is traced")
    ap.add_argument("--no-ablations", action="store_true")
    ap.add_argument("--logits-only", action="store_true", help="write only the checkpoint and the seqN tensors")
    ap.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="a seed gives other weights on each")
    ap.add_argument("--threads", type=int, default=1)
    args = ap.parse_args()

    shape = shapes.SHAPES[args.shape]
    cfg = {**shapes.COMMON, **shape.config}
    for item in args.set:
        key, _, value = item.partition("=")
        if key not in cfg:
            ap.error(f"--set: unknown config key {key!r}")
        try:
            cfg[key] = json.loads(value)
        except json.JSONDecodeError:
            ap.error(f"--set: the value of {key} is not JSON")
    try:
        shapes.check(cfg)
    except ValueError as error:
        ap.error(str(error))
    args.lengths = sorted(set(args.lengths or shape.lengths))
    if args.lengths[0] < 1 or args.lengths[-1] < 2:
        ap.error("lengths must be positive and the longest at least 2")
    if args.device == "cuda" and not torch.cuda.is_available():
        ap.error("--device cuda: torch sees no GPU")
    return args, cfg


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    """Prints how long the body took, with the GPU work that it queued."""
    start = time.perf_counter()
    yield
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    print(f"{time.perf_counter() - start:6.1f} s  {name}", flush=True)


def report(
    args: argparse.Namespace,
    cfg: Config,
    disk: Tensors,
    model: transformers.DeepseekV4ForCausalLM,
    sequences: list[Tensor],
) -> None:
    """Writes and prints report.json. Exits with an error if a float32 check fails."""
    yardstick = Yardstick(args.out, sequences)
    with phase("check the folder"):
        checks = yardstick.checks(model, args.experts)
    with phase("run in bfloat16"):
        bfloat16 = yardstick.bfloat16(cfg, disk)
    mistakes = {}
    if not args.no_ablations:
        with phase("run the ablations"):
            mistakes = yardstick.mistakes(cfg, disk)
    sections = {
        "seed": args.seed,
        "shape": args.shape,
        "experts": args.experts,
        "versions": {"transformers": transformers.__version__, "torch": torch.__version__},
        "checkpoint_bytes": sum(f.stat().st_size for f in args.out.glob("model*")),
        "logit_rms": yardstick.logit_rms(),
        "checks": checks,
        "bfloat16": bfloat16,
        "ablations on the longest sequence": mistakes,
    }
    write_json(args.out / "report.json", sections)
    for section, value in sections.items():
        if isinstance(value, dict):
            print(section, *(f"  {k}: {v}" for k, v in value.items()), sep="\n")
        else:
            print(f"{section}: {value}")
    failed = [name for name, d in checks.items() if not d["max"] <= F32_TOLERANCE]
    if failed:
        sys.exit("failed: " + ", ".join(failed))


@torch.no_grad()
def main() -> None:
    args, cfg = parse_arguments()
    torch.set_num_threads(args.threads)
    torch.set_float32_matmul_precision("highest")  # no TF32
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "report.json").unlink(missing_ok=True)

    with phase("draw the weights"):
        rng = torch.Generator(args.device).manual_seed(args.seed)
        disk = draw_checkpoint(cfg, args.experts, rng)
        sequences = [torch.randint(2, cfg["vocab_size"], (n,), generator=rng, device=args.device) for n in args.lengths]
    with phase("build the model"):
        model = build_model(cfg, disk)
    if args.experts == "nvfp4":
        with phase("calibrate the input scales"):
            disk |= calibrate_input_scales(model, sequences[-1])

    expected: Tensors = {}
    with phase("run the sequences"):
        for tokens in sequences:
            expected |= sequence_outputs(model, tokens)
    if not args.logits_only:
        with phase("trace the longest sequence"):
            traced, streams = trace(model, cfg, sequences[-1])
            expected |= traced
            if cfg["num_nextn_predict_layers"]:
                expected |= mtp_outputs(cfg, disk, streams, sequences[-1])

    with phase("write the folder"):
        write_checkpoint(args.out, cfg, disk, args.experts)
        write_tensors(args.out / "expected.safetensors", expected)
    if not args.logits_only:
        report(args, cfg, disk, model, sequences)


if __name__ == "__main__":
    main()
