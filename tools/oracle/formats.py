"""The checkpoints' number formats: block-scaled FP8, MXFP4 and NVFP4. Results stay on their input's device."""

import torch
from torch import Tensor

Tensors = dict[str, Tensor]

E4M3_MAX, E2M1_MAX = 448, 6
# Halfway between the magnitudes of E2M1, which are 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
E2M1_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)
SCALE_SUFFIXES = (".scale", ".weight_scale", ".weight_scale_2", ".input_scale")


def to_e8m0(exponent: Tensor) -> Tensor:
    return (exponent + 127).to(torch.uint8).view(torch.float8_e8m0fnu)


def from_e8m0(scale: Tensor) -> Tensor:
    """The byte is a float32's exponent field, so this is exact on any device. Byte 0 is the subnormal 2^-127."""
    return (scale.view(torch.uint8).int() << 23).clamp(min=1 << 22).view(torch.float32)


def spread(scale: Tensor, rows: int, cols: int) -> Tensor:
    """Repeats each scale over its block."""
    return scale[:, None, :, None].expand(-1, rows, -1, cols).reshape(len(scale) * rows, -1)


def block_amax(w: Tensor, rows: int, cols: int) -> Tensor:
    return w.abs().view(w.shape[0] // rows, rows, w.shape[1] // cols, cols).amax((1, 3))


def pack_e2m1(x: Tensor) -> Tensor:
    """Rounds to the nearest value, a tie towards zero. Even columns go to the low nibble."""
    magnitude, code = x.abs(), (x < 0).view(torch.uint8) << 3
    for midpoint in E2M1_MIDPOINTS:
        code += (magnitude > midpoint).view(torch.uint8)
    return code[:, 0::2] | code[:, 1::2] << 4


def unpack_e2m1(packed: Tensor) -> Tensor:
    byte = packed.view(torch.uint8)
    code = torch.stack([byte & 15, byte >> 4], -1).flatten(1)
    # The same fields, placed in an E4M3, stand for 1/64 of the value: the exponent biases are 1 and 7.
    return ((code & 8) << 4 | (code & 7) << 2).view(torch.float8_e4m3fn).float().mul_(64)


def fp8(stem: str, w: Tensor, headroom: Tensor | int = 0) -> Tensors:
    """E4M3 in blocks of 128 x 128. `headroom` is added to the exponent of each block's scale."""
    scale = to_e8m0((block_amax(w, 128, 128) / E4M3_MAX).log2().ceil() + headroom)
    values = (w / spread(from_e8m0(scale), 128, 128)).to(torch.float8_e4m3fn)
    return {stem + ".weight": values, stem + ".scale": scale}


def mxfp4(stem: str, w: Tensor) -> Tensors:
    scale = to_e8m0((block_amax(w, 1, 32) / E2M1_MAX).log2().ceil())
    values = pack_e2m1(w / spread(from_e8m0(scale), 1, 32)).view(torch.int8)
    return {stem + ".weight": values, stem + ".scale": scale}


def nvfp4_global_scale(amax: Tensor) -> Tensor:
    return amax / (E2M1_MAX * E4M3_MAX)


def nvfp4(matrices: Tensors) -> Tensors:
    """Matrices, by stem, that share one global scale."""
    amaxes = {stem: block_amax(w, 1, 16) for stem, w in matrices.items()}
    # Rounded to bfloat16 so that code * block scale * global scale is exact in float32.
    shared = nvfp4_global_scale(torch.stack([amax.max() for amax in amaxes.values()]).max()).bfloat16().float()
    out = {}
    for stem, w in matrices.items():
        scale = (amaxes[stem] / E2M1_MAX / shared).clamp(2**-6, E4M3_MAX).to(torch.float8_e4m3fn)
        out[stem + ".weight"] = pack_e2m1(w / spread(scale.float() * shared, 1, 16))
        out[stem + ".weight_scale"] = scale
        out[stem + ".weight_scale_2"] = shared.clone()
    return out


def dequantise(disk: Tensors, name: str) -> Tensor:
    """The exact float32 values of one stored tensor, its scales folded in. Hash tables stay int64."""
    t, stem = disk[name], name.removesuffix(".weight")
    match t.dtype:
        case torch.float8_e4m3fn:
            return t.float() * spread(from_e8m0(disk[stem + ".scale"]), 128, 128)
        case torch.int8:
            return unpack_e2m1(t) * spread(from_e8m0(disk[stem + ".scale"]), 1, 32)
        case torch.uint8:
            return unpack_e2m1(t) * spread(disk[stem + ".weight_scale"].float() * disk[stem + ".weight_scale_2"], 1, 16)
        case torch.int64:
            return t
        case _:
            return t.float()
