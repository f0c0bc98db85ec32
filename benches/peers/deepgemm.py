"""DeepGEMM: FP8 projections, and indexer scores over FP8 keys. It gets its inputs already quantised."""

from collections.abc import Iterator
from functools import cache, partial

import deep_gemm
import torch

from timing import DEVICE, Case, Part, Work

# Outputs and inputs.
PROJECTIONS = [(1536, 4096), (32768, 1024), (8192, 1024), (8192, 4096), (4096, 8192), (4096, 4096), (4096, 2048)]
SCALE_BLOCK = 128
PREFILL_ROWS = 4096

HEADS = 64
KEY_WIDTH = 128
# A page holds its keys in E4M3, then a float32 scale for each.
PAGE_KEYS = 64
SCALES_AT = PAGE_KEYS * KEY_WIDTH
KEY_BYTES = KEY_WIDTH + 4
# Enough for the largest case: 128 requests of 256K keys.
PAGES = 128 * 4096


def cases() -> Iterator[Case]:
    for family, rows in [("dense_decode", 1), ("dense_decode", 32), ("dense_prefill", PREFILL_ROWS)]:
        parts = [Part(f"projection {n}x{k} of {rows} rows", partial(project, rows, n, k)) for n, k in PROJECTIONS]
        yield Case(f"{family}/m{rows}", "DeepGEMM", parts)
    for thousands in (2, 8, 32, 256):
        for batch in (1, 8, 32, 128):
            part = Part(f"paged scores of {batch} rows", partial(score_pages, batch, 1024 * thousands))
            yield Case(f"indexer_decode/fp8/k{thousands}K/b{batch}", "DeepGEMM, scores only", [part])
    for thousands in (2, 8, 32):
        part = Part("prefill scores", partial(score_prompt, 1024 * thousands))
        yield Case(f"indexer_prefill/fp8/k{thousands}K", "DeepGEMM, scores only", [part])


def project(rows: int, outputs: int, inputs: int) -> Work:
    deep_gemm.set_pdl(True)
    count = 4 if rows > 128 else 24
    x, weights = random_fp8(count, rows, inputs), random_fp8(count, outputs, inputs)
    # Column-major and padded to four rows, or DeepGEMM would spend a launch on making it so.
    x_scales = random_scales(inputs // SCALE_BLOCK, -(-rows // 4) * 4).t()[:rows]
    weight_scales = random_scales(count, outputs // SCALE_BLOCK, inputs // SCALE_BLOCK)
    out = torch.empty((rows, outputs), dtype=torch.bfloat16, device=DEVICE)

    def call(index: int) -> None:
        deep_gemm.fp8_gemm_nt((x[index], x_scales), (weights[index], weight_scales[index]), out, compiled_dims="nk")

    call(0)
    first_block = weights[0, :SCALE_BLOCK].float() * weight_scales[0, 0].repeat_interleave(SCALE_BLOCK)
    last_row = x[0, -1].float() * x_scales[-1].repeat_interleave(SCALE_BLOCK)
    return Work(call, count, out[-1, :SCALE_BLOCK], first_block @ last_row)


def score_pages(batch: int, keys: int) -> Work:
    deep_gemm.set_pdl(False)
    pool, needed = key_pages(), batch * keys // PAGE_KEYS
    count = max(2, min(32, PAGES // needed))
    shuffled = torch.randperm(PAGES, device=DEVICE).repeat(2)
    table = shuffled[: count * needed].view(count, batch, keys // PAGE_KEYS).int()
    queries, weights = random_fp8(count, batch, 1, HEADS, KEY_WIDTH), random_float32(count, batch, HEADS)
    lengths = torch.full((batch, 1), keys, dtype=torch.int32, device=DEVICE)
    # A server makes this once for all layers, so it is not timed.
    schedule = as_tensor(deep_gemm.get_paged_mqa_logits_metadata(lengths, PAGE_KEYS, deep_gemm.get_num_sms()))

    def call(index: int) -> object:
        pages = pool.view(PAGES, PAGE_KEYS, 1, KEY_BYTES)
        return deep_gemm.fp8_paged_mqa_logits(
            queries[index], pages, weights[index], lengths, table[index], schedule, keys, False
        )

    got, page = as_tensor(call(0)), pool[int(table[0, -1, -1])]
    last_keys = page[:SCALES_AT].view(torch.float8_e4m3fn).view(PAGE_KEYS, KEY_WIDTH)
    wanted = scores(queries[0, -1, 0], weights[0, -1], last_keys, page[SCALES_AT:].view(torch.float32))
    return Work(call, count, got[-1, keys - PAGE_KEYS : keys], wanted)


def score_prompt(keys: int) -> Work:
    deep_gemm.set_pdl(False)
    queries, weights = random_fp8(PREFILL_ROWS, HEADS, KEY_WIDTH), random_float32(PREFILL_ROWS, HEADS)
    values, scales = random_fp8(keys, KEY_WIDTH), random_scales(keys)
    starts, ends = (torch.full((PREFILL_ROWS,), at, dtype=torch.int32, device=DEVICE) for at in (0, keys))

    def call(_: int) -> object:
        return deep_gemm.fp8_mqa_logits(queries, (values, scales), weights, starts, ends, False)

    return Work(call, 2, as_tensor(call(0))[-1, :keys], scores(queries[-1], weights[-1], values, scales))


def scores(query: torch.Tensor, weights: torch.Tensor, keys: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return (weights @ (query.float() @ keys.float().T).relu()) * scales


@cache
def key_pages() -> torch.Tensor:
    pool = torch.empty((PAGES, PAGE_KEYS * KEY_BYTES), dtype=torch.uint8, device=DEVICE)
    for pages in pool.split(32768):
        pages[:, :SCALES_AT] = random_fp8(len(pages), SCALES_AT).view(torch.uint8)
        pages[:, SCALES_AT:] = random_scales(len(pages), PAGE_KEYS).view(torch.uint8)
    return pool


def as_tensor(result: object) -> torch.Tensor:
    """DeepGEMM may answer with a tensor of tvm-ffi's."""
    return result if isinstance(result, torch.Tensor) else torch.from_dlpack(result)


def random_fp8(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE).to(torch.float8_e4m3fn)


def random_float32(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.float32, device=DEVICE)


def random_scales(*shape: int) -> torch.Tensor:
    return torch.rand(shape, device=DEVICE) + 0.5
