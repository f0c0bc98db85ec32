// Sparse attention with a sink: one softmax over a row's window and its compressed entries.
//
//   queries   bf16    [rows, HEADS, HEAD_DIM]   read as projected; normalised and rotated here
//   fresh     KvFp8   [rows]                    read for window positions inside the row's run
//   ring      KvFp8   [slots, WINDOW]           read for those before it
//   pages     KvFp8   [pages, PAGE_ROWS]        read through the page table, unless RATIO is 0
//   picked    i32     [rows, PICKS]             read if PICKS > 0, -1 adding nothing; else every
//                                               visible entry is attended
//   out       bf16    [rows, HEADS, HEAD_DIM]   written in full if SPLITS is 1; zeros for padding
//   partials  Partial [rows, HEADS, SPLITS]     written otherwise, for `attention_merge`
//
// The row's keys are cut into tiles of 32, and the tiles into SPLITS equal stretches, so the order
// of every sum follows from the row's own length.
//
// A cached vector is both key and value, and each of the eight warps owns 64 of its channels: one
// scale's worth, or the rotated part. A warp loads its channels from global memory into mma
// fragments, uses them for its share of the logits, transposes them in registers and uses them
// again as values. Only logits and odds pass through shared memory.

#include "attention.cuh"
#include "cache_rows.cuh"
#include "widen.cuh"

static_assert(WARPS == HEAD_DIM / 64);

constexpr int TILE = 32;
constexpr int BLOCK_HEADS = 16 * HEAD_TILES;
constexpr int HEAD_BLOCKS = ceil_div(HEADS, BLOCK_HEADS);
constexpr int PAGE_ROWS = RATIO ? PAGE_TOKENS / RATIO : 1;
constexpr int LOCATED = 768;     // Keys whose addresses are looked up in one go.
constexpr int PITCH = TILE + 8;  // Keeps neighbouring heads on different banks.

using Key = RowBytes<const u8>;  // Null where there is none.
using Sixteen = Pack<u32, 8>;    // A lane's adjacent channels.

struct alignas(16) Memory {
  float logits[WARPS][BLOCK_HEADS][PITCH];
  Key keys[LOCATED];
  bf16 odds[BLOCK_HEADS][PITCH];
  float squares[WARPS][BLOCK_HEADS];
  float fade[BLOCK_HEADS];
  float peak[BLOCK_HEADS];
  float total[BLOCK_HEADS];
};

__device__ inline int warp() { return threadIdx.x / 32; }
__device__ inline int g() { return threadIdx.x % 32 / 4; }
__device__ inline int t() { return threadIdx.x % 4; }
__device__ inline int channel() { return 64 * warp() + 16 * t(); }
__device__ inline bool owns_rotated_part() { return warp() == WARPS - 1; }

// Key number `i` of a row: the window, oldest first, and then the entries.
__device__ inline Key locate(const SparseAttentionParams& p, i64 index, const Row& row, int window,
                             int i) {
  if (i < window) {
    const int back = window - 1 - i;
    if (back <= row.before) return row_in<KvFp8, 1>(p.fresh + (index - back) * p.fresh_stride, 0);
    return row_in<KvFp8, WINDOW>(p.ring + row.slot * p.ring_stride, (row.position - back) % WINDOW);
  }
  const int entry = PICKS ? p.picked[index * PICKS + i - window] : i - window;
  if (entry < 0) return {};
  const int page = p.page_table[i64(row.slot) * p.table_width + entry / PAGE_ROWS];
  return row_in<KvFp8, PAGE_ROWS>(p.pages + page * p.page_stride, entry % PAGE_ROWS);
}

// A lane's bytes of keys g, g + 8, ... of a tile. An absent key is zeros, never a load.
struct RawTile {
  Pack<Pack<u32, 4>, 2> bytes[TILE / 8];
  u32 scales[TILE / 8];
};

__device__ inline RawTile load_tile(const Key* keys) {
  RawTile raw = {};
#pragma unroll
  for (int n = 0; n < TILE / 8; ++n) {
    const Key key = keys[8 * n + g()];
    if (!key.data) continue;
    if (owns_rotated_part()) {
      raw.bytes[n] = load_pack<Pack<u32, 4>, 2>(key.data + KvFp8::PLAIN + 32 * t());
    } else {
      raw.bytes[n][0] = load_pack<u32, 4>(key.data + channel());
      raw.scales[n] = key.scales[warp()];
    }
  }
  return raw;
}

__device__ inline void widen_tile(const RawTile& raw, Sixteen (&keys)[TILE / 8]) {
#pragma unroll
  for (int n = 0; n < TILE / 8; ++n) {
    if (owns_rotated_part()) {
#pragma unroll
      for (int i = 0; i < 8; ++i) keys[n][i] = raw.bytes[n][i / 4][i % 4];
    } else {
      keys[n] = widen_e4m3(raw.bytes[n][0], power_pair(raw.scales[n] + E4M3_SHORTFALL));
    }
  }
}

// Leaves this warp's share of each logit in shared memory.
__device__ inline void add_up_logits(Memory& memory, const Sixteen (&queries)[2 * HEAD_TILES],
                                     const Sixteen (&keys)[TILE / 8]) {
#pragma unroll
  for (int m = 0; m < HEAD_TILES; ++m) {
    const Sixteen &top = queries[2 * m], &bottom = queries[2 * m + 1];
    float sums[TILE / 8][4] = {};
#pragma unroll
    for (int i = 0; i < 4 * TILE / 8; ++i) {
      const int n = i % (TILE / 8), k = i / (TILE / 8) * 2;
      mma(sums[n], top[k], bottom[k], top[k + 1], bottom[k + 1], keys[n][k], keys[n][k + 1]);
    }
#pragma unroll
    for (int i = 0; i < 2 * TILE / 8; ++i) {
      const int n = i / 2, half = i % 2;
      store(&memory.logits[warp()][16 * m + 8 * half + g()][8 * n + 2 * t()],
            Pack<float, 2>{sums[n][2 * half], sums[n][2 * half + 1]});
    }
  }
}

// The running softmax of one head, kept by eight threads that take four keys of a tile each.
struct Softmax {
  float peak = minus_infinity();
  float total = 0.f;  // This thread's share.

  __device__ static bool is_mine() { return threadIdx.x < 8 * BLOCK_HEADS; }
  __device__ static int head() { return threadIdx.x / 8; }

  // What turns the head's products into base-two logits, the query's normalisation included.
  __device__ static float scale(const Memory& memory, float eps) {
    float squares = 0.f;
#pragma unroll
    for (int w = 0; w < WARPS; ++w) squares += memory.squares[w][head()];
    return inverse_rms(squares, HEAD_DIM, eps) * rsqrtf(HEAD_DIM) * LOG2_E;
  }

  __device__ void add_tile(Memory& memory, const Key* keys, float scale) {
    const int first = threadIdx.x % 8 * 4;
    Quad x = {};
#pragma unroll
    for (int w = 0; w < WARPS; ++w) {
      const Quad share = load<4>(&memory.logits[w][head()][first]);
#pragma unroll
      for (int i = 0; i < 4; ++i) x[i] += share[i];
    }
    const float before = peak;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      x[i] = keys[first + i].data ? x[i] * scale : minus_infinity();
      peak = fmaxf(peak, x[i]);
    }
    peak = warp_max<8>(peak);
    const float base = peak == minus_infinity() ? 0.f : peak, fade = exp2f(before - base);
    total *= fade;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      x[i] = round_to_bf16(exp2f(x[i] - base));  // The total must add what the values get.
      total += x[i];
    }
    store(&memory.odds[head()][first], x);
    if (first == 0) memory.fade[head()] = fade;
  }
};

// Output tile r of a lane holds its channels 2r and 2r + 1.
using Sums = float[HEAD_TILES][8][4];

__device__ inline void add_values(Sums& sums, const Memory& memory,
                                  const Sixteen (&keys)[TILE / 8]) {
#pragma unroll
  for (int i = 0; i < 2 * HEAD_TILES; ++i) {
    const float fade = memory.fade[8 * i + g()];
#pragma unroll
    for (int j = 0; j < 16; ++j) sums[i / 2][j / 2][i % 2 * 2 + j % 2] *= fade;
  }
#pragma unroll
  for (int n = 0; n < TILE / 8; n += 2) {
    u32 odds[HEAD_TILES][4];
#pragma unroll
    for (int i = 0; i < 4 * HEAD_TILES; ++i) {
      const int head = i / 4 * 16 + i % 2 * 8 + g(), key = 8 * (n + i / 2 % 2) + 2 * t();
      odds[i / 4][i % 4] = load_pack<u32, 1>(&memory.odds[head][key])[0];
    }
#pragma unroll
    for (int r = 0; r < 8; ++r) {
      const u32 early = transpose(keys[n][r]), late = transpose(keys[n + 1][r]);
#pragma unroll
      for (int m = 0; m < HEAD_TILES; ++m) {
        mma(sums[m][r], odds[m][0], odds[m][1], odds[m][2], odds[m][3], early, late);
      }
    }
  }
}

KERNEL(sparse_attention, SparseAttentionParams) {
  wait_for_producers();
  Memory& memory = shared_memory<Memory>();
  const i64 index = blockIdx.x / HEAD_BLOCKS;
  const int first_head = blockIdx.x % HEAD_BLOCKS * BLOCK_HEADS;
  const float* turns = p.rope + index * ROPE_DIM;
  const Row row = p.rows[index];

  Sixteen queries[2 * HEAD_TILES] = {};
#pragma unroll
  for (int i = 0; i < 2 * HEAD_TILES; ++i) {
    const int head = first_head + 8 * i + g();
    if (head >= HEADS) continue;
    queries[i] = load_pack<u32, 8>(p.queries + (index * HEADS + head) * HEAD_DIM + channel());
  }
#pragma unroll
  for (int i = 0; i < 2 * HEAD_TILES; ++i) {
    auto x = unpack(queries[i]);
    const float squares = warp_sum<4>(add_squares(0.f, x));
    if (t() == 0) memory.squares[warp()][8 * i + g()] = squares;
    if (owns_rotated_part()) {
      rotate(x, turns + 16 * t());
      queries[i] = pack(x);
    }
  }

  const int seen = max(row.position + 1, 0), window = min(seen, WINDOW);
  const int visible = RATIO ? seen / (RATIO ? RATIO : 1) : 0;
  const int count = window + (PICKS ? min(visible, PICKS) : visible);
  const int stretch = ceil_div(count, TILE * SPLITS) * TILE;
  const int begin = blockIdx.y * stretch, end = min(begin + stretch, count);

  Softmax softmax;
  Sums sums = {};
  for (int first = begin; first < end; first += LOCATED) {
    const int located = min(LOCATED, ceil_div(end - first, TILE) * TILE);
    for (int i = threadIdx.x; i < located; i += THREADS) {
      memory.keys[i] = first + i < end ? locate(p, index, row, window, first + i) : Key{};
    }
    __syncthreads();
    const float scale = Softmax::is_mine() ? Softmax::scale(memory, p.eps) : 0.f;
    RawTile raw = load_tile(memory.keys);
    for (int tile = 0; tile < located; tile += TILE) {
      Sixteen keys[TILE / 8];
      widen_tile(raw, keys);
      if (tile + TILE < located) raw = load_tile(memory.keys + tile + TILE);
      add_up_logits(memory, queries, keys);
      __syncthreads();  // All shares are in, and all warps are done with the last tile's odds.
      if (Softmax::is_mine()) softmax.add_tile(memory, memory.keys + tile, scale);
      __syncthreads();  // The odds are in, and the logits and this tile's addresses are spent.
      add_values(sums, memory, keys);
    }
  }

  const float total = warp_sum<8>(softmax.total);
  if (Softmax::is_mine() && threadIdx.x % 8 == 0) {
    memory.peak[Softmax::head()] = softmax.peak;
    memory.total[Softmax::head()] = total;
  }
  __syncthreads();

#pragma unroll
  for (int i = 0; i < 2 * HEAD_TILES; ++i) {
    const int own = 8 * i + g(), head = first_head + own;
    if (head >= HEADS) continue;
    Pack<float, 16> mine;
#pragma unroll
    for (int j = 0; j < 16; ++j) mine[j] = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
    if constexpr (SPLITS == 1) {
      finish_head(mine, memory.peak[own], memory.total[own], p.sink[head], channel(), turns,
                  p.out + (index * HEADS + head) * HEAD_DIM);
    } else {
      Partial& partial =
          reinterpret_cast<Partial*>(p.partials)[(index * HEADS + head) * SPLITS + blockIdx.y];
      if (begin < end) store(partial.sums + channel(), mine);
      if (channel() == 0) partial.peak = memory.peak[own], partial.total = memory.total[own];
    }
  }
}
