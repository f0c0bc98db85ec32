import pytest
import torch

import lockstream

PAGE_SIZE = 64
K = 24


@pytest.fixture
def paged(device):
    """`q`, `kv_cache`, `weights`, `context_lens` and `block_table`, with padded pages as vLLM has them."""
    pool = torch.zeros(7, 8640, dtype=torch.uint8)
    pool[:, :8192] = torch.randn(7, 8192).to(torch.float8_e4m3fn).view(torch.uint8)
    pool[:, 8192:8448] = (torch.rand(7, PAGE_SIZE) + 0.5).view(torch.uint8)
    kv_cache = pool.to(device)[:, :8448].view(7, PAGE_SIZE, 1, 132)
    q = torch.randn(2, 2, 64, 128, device=device).to(torch.float8_e4m3fn)
    lengths = torch.tensor([[149, 150], [0, 20]], dtype=torch.int32, device=device)
    table = torch.tensor([[5, 0, 3], [6, 1, 2]], dtype=torch.int32, device=device)
    return q, kv_cache, torch.randn(4, 64, device=device), lengths, table


def plain_logits(q, kv_cache, weights, table):
    pages = kv_cache.flatten(1)[table.long()]
    keys = pages[..., :8192].view(torch.float8_e4m3fn).double().view(len(table), -1, 128)
    scales = pages[..., 8192:].view(torch.float32).flatten(1)
    products = torch.einsum("bnhd,bkd->bnhk", q.double(), keys).relu() * scales[:, None, None]
    return (products.flatten(0, 1) * weights[..., None]).sum(1).float()


def visible(scores, lengths):
    return torch.arange(scores.shape[1], device=scores.device) < lengths.view(-1, 1)


def plain_topk(scores, lengths, table):
    """The physical indices and the positions, for scores above -inf."""
    masked = scores.masked_fill(~visible(scores, lengths), -torch.inf)
    positions = masked.sort(descending=True, stable=True).indices[:, :K].sort().values
    pages = table.repeat_interleave(len(scores) // len(table), 0).gather(1, positions // PAGE_SIZE)
    padding = positions >= lengths.view(-1, 1)
    return [each.masked_fill(padding, -1).int() for each in (pages * PAGE_SIZE + positions % PAGE_SIZE, positions)]


def assert_scores_match_pytorch(got, paged):
    q, kv_cache, weights, lengths, table = paged
    want = plain_logits(q, kv_cache, weights, table)
    seen = visible(want, lengths)
    # Products are exact, and float32 sums of terms near 100 in all run in another order.
    torch.testing.assert_close(got[seen], want[seen], rtol=1e-5, atol=2e-4)


def test_decodes_scores_match_pytorch(run, paged):
    assert_scores_match_pytorch(run(lockstream.indexer_scores, *paged, mode="decode"), paged)


@pytest.mark.parametrize("mode", ["prefill", "prefill_native"])
def test_prefills_scores_match_pytorch(paged, mode):
    q, kv_cache = paged[:2]
    if mode == "prefill_native" and q.is_cuda and torch.cuda.get_device_capability() == (9, 0):
        # Hopper's FP8 wgmma keeps about 14 bits of a sum, which is exact for small whole numbers.
        for values in (q, kv_cache.flatten(1)[:, :8192].view(q.dtype)):
            values.copy_(values.float().round())
    assert_scores_match_pytorch(lockstream.indexer_scores(*paged, mode=mode), paged)


def test_scores_leave_strided_logits_beyond_a_length_as_they_are(paged, device):
    room = torch.full((4, 256), -torch.inf, device=device)
    lockstream.indexer_scores(*paged, 150, mode="decode", logits=room[:, :150])
    assert torch.equal(room.isfinite(), visible(room, paged[3]))


def test_topk_matches_a_stable_sort(run, paged, device):
    lengths, table = paged[3:]
    scores = torch.randint(9, (4, 256), device=device).float()[:, :150]
    raw = torch.empty(4, K, dtype=torch.int32, device=device)
    got = run(lockstream.indexer_topk, scores, lengths, K, page_table=table, page_size=PAGE_SIZE, raw_indices=raw)
    torch.testing.assert_close([got, raw], plain_topk(scores, lengths, table))
    assert torch.equal(lockstream.indexer_topk(scores, lengths.flatten(), K), raw)


def test_selection_is_the_topk_of_the_scores(run, paged):
    want, _ = plain_topk(lockstream.indexer_scores(*paged, mode="decode"), *paged[3:])
    assert torch.equal(run(lockstream.indexer_select, *paged, K, mode="decode"), want)


def test_sizes_that_are_missing_or_disagree_are_refused(paged, device):
    scores, (lengths, table) = torch.zeros(4, 150, device=device), paged[3:]
    with pytest.raises(TypeError, match="`k` or `indices` must be given"):
        lockstream.indexer_topk(scores, lengths)
    with pytest.raises(TypeError, match="`page_table` needs a `page_size`"):
        lockstream.indexer_topk(scores, lengths, K, page_table=table)
    with pytest.raises(ValueError, match=r"`logits` is \[4, 150\] but `max_context_len` is 192"):
        lockstream.indexer_scores(*paged, 192, mode="decode", logits=scores)
