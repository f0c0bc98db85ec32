"""The indexer's scores and top-k, on the tensors that DeepGEMM's and SGLang's kernels take."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ._calls import Mode, Options, Tensor, call, empty, shape

if TYPE_CHECKING:
    from typing_extensions import Unpack


def indexer_scores(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    max_context_len: int | None = None,
    *,
    mode: Mode,
    logits: Tensor | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """DeepGEMM's `fp8_paged_mqa_logits`: `(weights @ relu(q @ keys.T)) * scales` for each of `batch * next_n` rows.

    Logits beyond a row's length are not written, as with `clean_logits=False`. A negative length counts as zero, and
    one beyond the logits or the table as far as both reach. The pool's last page stands in for one that it lacks.

    Args:
        q: float8_e4m3fn `[batch, next_n, heads, 128]`.
        kv_cache: uint8 `[pages, page_size, 1, 132]`. A page has 32, 64 or 128 keys in E4M3, and then a float32 scale
            for each. Pages may be any multiple of 16 bytes apart.
        weights: float32 `[rows, heads]`, with the queries' scales and any normalisation in them.
        context_lens: int32 `[batch, next_n]` or `[rows]`: the keys that each row sees.
        block_table: int32 `[batch, pages]`. For a prompt, each token may repeat its request's row.
        max_context_len: The columns of the logits. By default those of `logits`, or as many as the table reaches.
        mode: Which kernels run; see `Mode`. Products are exact in all of them.
        logits: float32 `[rows, max_context_len]` with any row stride, which is written and returned.
    """
    op = "indexer_scores"
    if logits is None:
        if max_context_len is None:
            max_context_len = shape(op, "block_table", block_table, 2)[1] * shape(op, "kv_cache", kv_cache, 4)[1]
        logits = empty(q, (_rows(op, q), _columns(op, "max_context_len", max_context_len)), "float32")
    else:
        _require_columns(op, "logits", logits, "max_context_len", max_context_len)
    call(op, (mode, q, kv_cache, weights, context_lens, block_table, logits), options)
    return logits


def indexer_topk(
    scores: Tensor,
    lengths: Tensor,
    k: int | None = None,
    *,
    page_table: Tensor | None = None,
    page_size: int | None = None,
    indices: Tensor | None = None,
    raw_indices: Tensor | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """The exact top-k of each row's first `lengths[row]` scores, as SGLang's `topk_transform_512` takes them.

    Positions ascend, and a row with fewer than `k` ends in -1. Of equal scores the lower position wins, and NaN ranks
    below every number. With a table, each becomes `page_table[position // page_size] * page_size + position %
    page_size`, or -1 if that is negative or beyond int32. Lengths are bounded as in `indexer_scores`.

    Args:
        scores: float32 `[rows, max_context_len]` with any row stride. Rows of whole, aligned 16 bytes are read fastest.
        lengths: int32 `[batch, next_n]` or `[rows]`.
        k: Up to 4,096. By default the columns of `indices`.
        page_table: int32 `[batch, pages]` or `[rows, pages]`.
        page_size: The keys in a page of that table.
        indices: int32 `[rows, k]`, which is written and returned.
        raw_indices: int32 `[rows, k]`, which gets the positions.
    """
    op = "indexer_topk"
    if page_table is not None and page_size is None:
        raise TypeError(f"{op}: `page_table` needs a `page_size`")
    if indices is None:
        indices = empty(scores, (shape(op, "scores", scores, 2)[0], _columns(op, "k", k)), "int32")
    else:
        _require_columns(op, "indices", indices, "k", k)
    call(op, (scores, lengths, page_table, 1 if page_size is None else page_size, indices, raw_indices), options)
    return indices


def indexer_select(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    k: int | None = None,
    *,
    mode: Mode,
    indices: Tensor | None = None,
    raw_indices: Tensor | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """What `indexer_scores` and then `indexer_topk` give on these arguments, with `block_table` as the page table.

    The logits lie in the workspace, with rows as wide as the table reaches and up to 512 MiB in all. A row with no more
    than `k` keys is not scored. In "decode", long rows and large batches are scored and selected from in one launch.
    """
    op = "indexer_select"
    if indices is None:
        indices = empty(q, (_rows(op, q), _columns(op, "k", k)), "int32")
    else:
        _require_columns(op, "indices", indices, "k", k)
    call(op, (mode, q, kv_cache, weights, context_lens, block_table, indices, raw_indices), options)
    return indices


def _rows(op: str, q: object) -> int:
    batch, next_n, _, _ = shape(op, "q", q, 4)
    return batch * next_n


def _columns(op: str, name: str, columns: int | None) -> int:
    if columns is None:
        raise TypeError(f"{op}: `{name}` or `indices` must be given")
    if columns < 0:
        raise ValueError(f"{op}: `{name}` is {columns} but must not be negative")
    return columns


def _require_columns(op: str, out_name: str, out: object, name: str, columns: int | None) -> None:
    if columns is not None and (sizes := shape(op, out_name, out, 2))[1] != columns:
        raise ValueError(f"{op}: `{out_name}` is {list(sizes)} but `{name}` is {columns}")
