"""What every function is made of: its outputs, and the way to its native entry point."""

from __future__ import annotations

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, Literal, TypedDict, TypeVar

from . import _native

Tensor = TypeVar("Tensor", bound=Any)
"""A tensor with `__dlpack__`. In NumPy, bfloat16 is passed as its bits in `uint16`, and FP8 and FP4 in `uint8`."""

Mode = Literal["decode", "prefill", "prefill_native"]
"""Which kernels run. Each takes any number of rows, and between them the last bits differ.

"decode" is fastest up to a few hundred rows, and "prefill" for a prompt. "prefill_native" is "prefill" with SM120's FP8
and FP4 instructions, if they pass their check, or with Hopper's wgmma; activations are then rounded to FP8, and
Hopper's FP8 sums keep about 14 bits.
"""


class Options(TypedDict, total=False):
    """The keywords that every function takes. On the CPU they have no effect."""

    workspace: Any
    """Scratch memory of `workspace_bytes` or more, on the tensors' GPU. By default PyTorch's allocator lends it."""
    enable_pdl: bool
    """Lets the call begin while earlier kernels still run. After writing any weights, make one call without it."""
    stream: int | None
    """A `cudaStream_t`, for tensors that do not tell their current one. The call then borrows no workspace."""


_ENTRY_POINTS = {entry_point.name: entry_point.call for entry_point in _native.ENTRY_POINTS}
_HAS_TORCH = find_spec("torch") is not None
if _HAS_TORCH:
    from . import _torch


def call(name: str, arguments: tuple[object, ...], options: Options) -> None:
    """Runs an entry point. Only a trace takes the custom op, whose dispatch costs more than the call."""
    if _HAS_TORCH and _torch.is_compiling():
        _torch.trace(name, arguments, options)
    else:
        _ENTRY_POINTS[name](arguments, **options)


def shape(op: str, name: str, tensor: Any, *ranks: int) -> tuple[int, ...]:
    """The shape of an argument that an output's shape follows from. It must have one of `ranks`."""
    sizes: tuple[int, ...] | None = getattr(tensor, "shape", None)
    if sizes is None:
        raise TypeError(f"{op}: `{name}`, of type {type(tensor).__name__}, is not a tensor")
    if len(sizes) not in ranks:
        raise ValueError(f"{op}: `{name}` is {list(sizes)} but must have {' or '.join(map(str, ranks))} dimensions")
    return sizes


def empty(like: Tensor, sizes: tuple[int, ...], dtype: Literal["bfloat16", "float32", "int32"]) -> Tensor:
    """An output from the framework of `like`, on its device."""
    if _HAS_TORCH and isinstance(like, _torch.Tensor):
        return like.new_empty(size=sizes, dtype=_torch.DTYPES[dtype])  # PyTorch parses a keyword faster.
    if not hasattr(like, "__array_namespace__"):
        raise TypeError(f"outputs must be given, as with `out=`, for tensors of type {type(like).__name__}")
    arrays = like.__array_namespace__()
    return arrays.empty(sizes, dtype=getattr(arrays, "uint16" if dtype == "bfloat16" else dtype), device=like.device)


def workspace_bytes(function: Callable[..., object], /, *arguments: Any, **keywords: Any) -> int:
    """The size of the workspace that `function(*arguments, **keywords)` needs.

    It checks the arguments and compiles the kernels as that call would, but launches nothing.
    """
    query = _native.WorkspaceQuery()
    function(*arguments, **keywords, workspace=query)
    return query.bytes
