// Indexer scores: for each key that a row can see, the weighted sum over heads of the positive
// part of query times key.
//
//   queries       bf16   [count, HEADS, INDEX_DIM]   read
//   head_weights  f32    [count, HEADS]              read
//   pages         FORMAT [pages, PAGE_ROWS]          read through the page table
//   scores        f32    [count, score_width]        written for the visible keys, unless they
//                                                    number `skip_up_to` or fewer
//
// A warp keeps one row's queries in registers and streams keys past them, straight from global
// memory, 4 KB at a time. A row's `workers` warps take turns, and a score does not depend on whose
// turn it was. Neighbouring warps hold neighbouring rows, so in prefill they share keys through L1.

#include "cache_rows.cuh"
#include "widen.cuh"

using Format = FORMAT;

constexpr bool QUANTISED = Format::SCALES > 0;
constexpr int PAGE_ROWS = PAGE_TOKENS / INDEX_RATIO;
constexpr int TURN = 4096 / Format::DATA;
constexpr int HEAD_TILES = smaller(ceil_div(HEADS, 8), 8);
// A lane holds CHUNKS runs of RUN adjacent values of a key, 16 bytes each.
constexpr int CHUNKS = Format::DATA / 64, RUN = INDEX_DIM / 4 / CHUNKS;

// A lane's share of keys g, g + 8, ... of a turn. Rows past the last visible key are loaded too:
// they lie in the same page, and reach only their own scores, which are not stored.
struct Keys {
  Pack<u32, 4> chunks[TURN / 8][CHUNKS];
  float scale = 1.f;  // Of the key whose score this lane stores.

  __device__ void load_chunks(RowBytes<const u8> first, int tile, int chunk) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
    for (int i = 2 * tile; i < 2 * tile + 2; ++i) {
      const u8* key = first.data + (8 * i + g) * Format::DATA;
      chunks[i][chunk] = load_pack<u32, 4>(key + 64 * chunk + 16 * t);
    }
  }

  __device__ static int scored_key() { return threadIdx.x % 4 * 8 + threadIdx.x % 32 / 4; }

  __device__ void load_scale(RowBytes<const u8> first) {
    if (QUANTISED) scale = reinterpret_cast<const float*>(first.scales)[scored_key()];
  }
};

__device__ inline auto widen(const Pack<u32, 4>& chunk) {
  if constexpr (QUANTISED) {
    return widen_e4m3(chunk, power_pair(127 + E4M3_SHORTFALL));
  } else {
    return chunk;
  }
}

struct Heads {
  Pack<u32, RUN / 2> queries[HEAD_TILES][CHUNKS];
  float weights[HEAD_TILES][2];
};

__device__ inline Heads load_heads(const bf16* queries, const float* weights, int first) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  Heads heads = {};
#pragma unroll
  for (int n = 0; n < HEAD_TILES; ++n) {
    const int tile = first + 8 * n;
#pragma unroll
    for (int c = 0; c < CHUNKS; ++c) {
      if (tile + g >= HEADS) continue;
      heads.queries[n][c] =
          load_pack<u32, RUN / 2>(queries + (tile + g) * INDEX_DIM + (4 * c + t) * RUN);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (tile + 2 * t + i < HEADS) heads.weights[n][i] = weights[tile + 2 * t + i];
    }
  }
  return heads;
}

// The score of this lane's key. If there is `more`, each chunk is replaced by the `next` turn's as
// soon as it is spent, so loads are always in flight and need no registers of their own.
__device__ inline float score(Keys& keys, const Heads& heads, bool more, RowBytes<const u8> next) {
  float mine = 0.f;
#pragma unroll
  for (int m = 0; m < TURN / 16; ++m) {
    float sums[HEAD_TILES][4] = {};
#pragma unroll
    for (int c = 0; c < CHUNKS; ++c) {
      const auto top = widen(keys.chunks[2 * m][c]), bottom = widen(keys.chunks[2 * m + 1][c]);
#pragma unroll
      for (int i = 0; i < RUN / 4 * HEAD_TILES; ++i) {
        const int n = i % HEAD_TILES, k = i / HEAD_TILES * 2;
        const auto& query = heads.queries[n][c];
        mma(sums[n], top[k], bottom[k], top[k + 1], bottom[k + 1], query[k], query[k + 1]);
      }
      if (more) keys.load_chunks(next, m, c);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float sum = 0.f;
#pragma unroll
      for (int i = 0; i < 2 * HEAD_TILES; ++i) {
        sum = fmaf(fmaxf(sums[i / 2][2 * half + i % 2], 0.f), heads.weights[i / 2][i % 2], sum);
      }
      sum = warp_sum<4>(sum);
      if (threadIdx.x % 4 == 2 * m + half) mine = sum;
    }
  }
  mine = mine * keys.scale * rsqrtf(INDEX_DIM * HEADS);
  if (more) keys.load_scale(next);
  return mine;
}

KERNEL(indexer_scores, IndexerScoresParams) {
  wait_for_producers();
  const int warp = blockIdx.x * WARPS + threadIdx.x / 32, worker = warp / p.count;
  const i64 index = warp % p.count;
  const Row row = p.rows[index];
  const int visible = max(row.position + 1, 0) / INDEX_RATIO, stride = p.workers * TURN;
  if (worker >= p.workers || visible <= p.skip_up_to || worker * TURN >= visible) return;

  const int* table = p.page_table + i64(row.slot) * p.table_width;
  const auto page_of = [&](int key) { return table[min(key, visible - 1) / PAGE_ROWS]; };
  const auto keys_at = [&](int page, int key) {
    return row_in<Format, PAGE_ROWS>(p.pages + page * p.page_stride, key % PAGE_ROWS);
  };
  float* scores = p.scores + index * p.score_width;

  // Registers hold 64 heads; more take another pass, which adds to the scores of the first.
  for (int head = 0; head < HEADS; head += 8 * HEAD_TILES) {
    int first = worker * TURN;
    const auto start = keys_at(page_of(first), first);
    Keys keys;
#pragma unroll
    for (int i = 0; i < TURN / 16 * CHUNKS; ++i) keys.load_chunks(start, i / CHUNKS, i % CHUNKS);
    keys.load_scale(start);
    int next_page = page_of(first + stride);
    const Heads heads =
        load_heads(p.queries + index * HEADS * INDEX_DIM, p.head_weights + index * HEADS, head);
    for (; first < visible; first += stride) {
      const auto next = keys_at(next_page, first + stride);
      next_page = page_of(first + 2 * stride);
      const float mine = score(keys, heads, first + stride < visible, next);
      const int key = first + Keys::scored_key();
      if (key < min(visible, first + TURN)) scores[key] = head == 0 ? mine : scores[key] + mine;
    }
  }
}
