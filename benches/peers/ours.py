"""Lockstream, through its Python package. Calls are dependent launches, as those of benches/kernels are."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

import lockstream
from timing import Call

OUTPUTS: dict[object, list[str]] = {
    lockstream.linear: ["out"],
    lockstream.sparse_attention: ["out", "lse"],
    lockstream.indexer_scores: ["logits"],
    lockstream.indexer_topk: ["indices"],
    lockstream.indexer_select: ["indices"],
    lockstream.experts: ["out"],
    lockstream.mhc_post_pre: ["new_residual", "new_post", "new_comb", "layer_input"],
}


def binder(function: Callable[..., object]) -> Callable[..., Call]:
    return lambda **inputs: partial(function, **inputs, enable_pdl=True)


linear = fp8_linear = binder(lockstream.linear)
sparse_decode = sparse_prefill = flat_attention = binder(lockstream.sparse_attention)
scores = binder(lockstream.indexer_scores)
topk = binder(lockstream.indexer_topk)
select = binder(lockstream.indexer_select)
mhc = binder(lockstream.mhc_post_pre)
prepared = cache(lockstream.prepare_experts)


def experts(weights: tuple[Any, ...], **inputs: object) -> Call:
    return binder(lockstream.experts)(weights=prepared(*weights), **inputs)


def allocating_nothing(call: partial[Any]) -> Call:
    """The same call, given its outputs and its workspace."""
    results = call()
    given = dict(zip(OUTPUTS[call.func], results if isinstance(results, tuple) else [results], strict=True))
    if "lse" in given and given["lse"].ndim == 3:
        given["lse"] = given["lse"].swapaxes(1, 2)
    size = lockstream.workspace_bytes(call.func, **call.keywords)
    return partial(call, **given, workspace=next(iter(given.values())).new_empty(size, dtype=torch.uint8))
