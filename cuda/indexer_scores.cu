// Indexer scores: for each key that a row can see, the weighted sum over heads of the positive
// part of query times key.
//
//   queries       bf16   [rows, HEADS, INDEX_DIM]    read
//   head_weights  f32    [rows, HEADS]               read
//   pages         FORMAT [pages, PAGE_ROWS]          read through the page table
//   scores        f32    [rows, score_width]         written for the visible keys, unless they
//                                                    number `skip_up_to` or fewer
//
// Queries come as projected for bf16 keys, and are rotated here; for FP8 keys they come from
// `index_query`. FP8 keys meet them in f16, which one instruction converts to.
//
// A block takes one row. Each of its warps keeps the row's queries in registers and streams keys
// past them, 4 KB to a turn; the warps of all the row's blocks take turns, and a score does not
// depend on whose turn it was. Each lane copies just the bytes that it will use, so the pipeline
// through shared memory needs no barrier.

#include "cache_rows.cuh"

using Format = FORMAT;

constexpr bool QUANTISED = Format::SCALES > 0;
constexpr int PAGE_ROWS = PAGE_TOKENS / INDEX_RATIO;
constexpr int TURN = 4096 / Format::DATA;
constexpr int HEAD_TILES = smaller(ceil_div(HEADS, 8), 8);
// A lane holds CHUNKS runs of RUN adjacent values of a key, 16 bytes each.
constexpr int CHUNKS = Format::DATA / 64, RUN = INDEX_DIM / 4 / CHUNKS;

constexpr int STAGES = 3;

// Each lane's share of keys g, g + 8, ... of a turn. Rows past the last visible key are loaded too:
// they lie in the same page, and reach only their own scores, which are not stored.
struct Keys {
  Pack<u32, 4> chunks[TURN / 8][CHUNKS][32];
  float scales[32];  // Of the key whose score the lane stores.

  __device__ static int lane() { return threadIdx.x % 32; }
  __device__ static int scored_key() { return lane() % 4 * 8 + lane() / 4; }

  __device__ void fetch(RowBytes<const u8> first) {
    const u8* mine = first.data + lane() / 4 * Format::DATA + lane() % 4 * 16;
#pragma unroll
    for (int i = 0; i < TURN / 8 * CHUNKS; ++i) {
      copy_async<16>(&chunks[i / CHUNKS][i % CHUNKS][lane()],
                     mine + i / CHUNKS * 8 * Format::DATA + i % CHUNKS * 64);
    }
    if (QUANTISED) copy_async<4>(&scales[lane()], first.scales + 4 * scored_key());
  }
};

__device__ inline auto widen(Pack<u32, 4> chunk) {
  if constexpr (QUANTISED) {
    Pack<u32, 8> out;
#pragma unroll
    for (int i = 0; i < 8; ++i) out[i] = e4m3x2_to_f16x2(chunk[i / 2] >> i % 2 * 16);
    return out;
  } else {
    return chunk;
  }
}

using Run = Pack<u32, RUN / 2>;

struct Heads {
  Run queries[HEAD_TILES][CHUNKS];
  float weights[HEAD_TILES][2];
};

struct Memory {
  Keys early[STAGES - 1][WARPS];
  union {
    Keys last[WARPS];
    // The queries pass through here before the last stage is first used.
    Pack<u32, 4> queries[HEAD_TILES][CHUNKS][RUN / 8][32];
  };

  __device__ Keys& stage(int index) {
    return (index < STAGES - 1 ? early[index] : last)[threadIdx.x / 32];
  }
};

// A warp's share of the tiles of heads, which it readies for all.
struct Queries {
  static constexpr int OWN = ceil_div(HEAD_TILES, WARPS);
  Run runs[OWN][CHUNKS] = {};

  __device__ Queries(const bf16* all, int first_head) {
#pragma unroll
    for (int i = 0; i < OWN * CHUNKS; ++i) {
      const int head = first_head + 8 * (i / CHUNKS * WARPS + threadIdx.x / 32) + Keys::lane() / 4;
      if (head >= HEADS) continue;
      runs[i / CHUNKS][i % CHUNKS] =
          load_pack<u32, RUN / 2>(all + head * INDEX_DIM + channel(i % CHUNKS));
    }
  }

  __device__ static int channel(int chunk) { return (4 * chunk + threadIdx.x % 4) * RUN; }

  // Converts the queries for FP8 keys, or rotates them for bf16 ones.
  __device__ void share(Memory& memory, const float* turns) {
#pragma unroll
    for (int i = 0; i < OWN * CHUNKS; ++i) {
      const int tile = i / CHUNKS * WARPS + threadIdx.x / 32, chunk = i % CHUNKS;
      if (tile >= HEAD_TILES) continue;
      Run run = runs[i / CHUNKS][chunk];
      auto x = unpack(run);
      if constexpr (QUANTISED) {
#pragma unroll
        for (int j = 0; j < RUN / 2; ++j) run[j] = to_f16x2(x[2 * j], x[2 * j + 1]);
      } else if (chunk >= CHUNKS / 2) {
        rotate(x, turns + channel(chunk) - (INDEX_DIM - ROPE_DIM));
        run = pack(x);
      }
#pragma unroll
      for (int j = 0; j < RUN / 8; ++j) {
        memory.queries[tile][chunk][j][Keys::lane()] = {run[4 * j], run[4 * j + 1], run[4 * j + 2],
                                                        run[4 * j + 3]};
      }
    }
  }
};

__device__ inline void load_weights(Heads& heads, const float* weights, int first_head) {
#pragma unroll
  for (int i = 0; i < 2 * HEAD_TILES; ++i) {
    const int head = first_head + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
    heads.weights[i / 2][i % 2] = head < HEADS ? weights[head] : 0.f;
  }
}

__device__ inline void take_queries(Heads& heads, const Memory& memory) {
#pragma unroll
  for (int i = 0; i < HEAD_TILES * CHUNKS * RUN / 8; ++i) {
    const int j = i % (RUN / 8), chunk = i / (RUN / 8) % CHUNKS, tile = i / (RUN / 8) / CHUNKS;
    const Pack<u32, 4> words = memory.queries[tile][chunk][j][Keys::lane()];
#pragma unroll
    for (int k = 0; k < 4; ++k) heads.queries[tile][chunk][4 * j + k] = words[k];
  }
}

// The score of this lane's key.
__device__ inline float score(const Keys& keys, const Heads& heads) {
  float mine = 0.f;
#pragma unroll
  for (int m = 0; m < TURN / 16; ++m) {
    float sums[HEAD_TILES][4] = {};
#pragma unroll
    for (int c = 0; c < CHUNKS; ++c) {
      const auto top = widen(keys.chunks[2 * m][c][Keys::lane()]);
      const auto bottom = widen(keys.chunks[2 * m + 1][c][Keys::lane()]);
#pragma unroll
      for (int i = 0; i < RUN / 4 * HEAD_TILES; ++i) {
        const int n = i % HEAD_TILES, k = i / HEAD_TILES * 2;
        const auto& query = heads.queries[n][c];
        (QUANTISED ? mma_f16 : mma)(sums[n], top[k], bottom[k], top[k + 1], bottom[k + 1], query[k],
                                    query[k + 1]);
      }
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
  return mine * (QUANTISED ? keys.scales[Keys::lane()] : 1.f) * rsqrtf(INDEX_DIM * HEADS);
}

KERNEL(indexer_scores, IndexerScoresParams) {
  wait_for_producers();
  Memory& memory = shared_memory<Memory>();
  const i64 index = blockIdx.x;
  const Row row = p.rows[index];
  const int visible = max(row.position + 1, 0) / INDEX_RATIO, stride = gridDim.y * WARPS * TURN;
  if (visible <= p.skip_up_to || blockIdx.y * WARPS * TURN >= visible) return;

  const int* table = p.page_table + i64(row.slot) * p.table_width;
  const auto page_of = [&](int key) { return table[min(key, visible - 1) / PAGE_ROWS]; };
  const auto fetch = [&](int stage, int page, int key) {
    if (key < visible)
      memory.stage(stage).fetch(
          row_in<Format, PAGE_ROWS>(p.pages + page * p.page_stride, key % PAGE_ROWS));
    commit_copies();
  };
  float* scores = p.scores + index * p.score_width;

  // Registers hold 64 heads; more take another pass, which adds to the scores of the first.
  for (int head = 0; head < HEADS; head += 8 * HEAD_TILES) {
    int first = (blockIdx.y * WARPS + threadIdx.x / 32) * TURN, pages[STAGES + 1];
#pragma unroll
    for (int i = 0; i <= STAGES; ++i) pages[i] = page_of(first + i * stride);
    Queries queries(p.queries + index * HEADS * INDEX_DIM, head);
    Heads heads;
    load_weights(heads, p.head_weights + index * HEADS, head);
#pragma unroll
    for (int i = 0; i < STAGES - 1; ++i) fetch(i, pages[i], first + i * stride);
    if (head > 0) __syncthreads();  // Slower warps still use the last stage.
    queries.share(memory, p.rope + index * ROPE_DIM);
    __syncthreads();
    take_queries(heads, memory);
    __syncthreads();  // The last stage lies over what slower warps still read.
    fetch(STAGES - 1, pages[STAGES - 1], first + (STAGES - 1) * stride);

    for (int now = 0, page = pages[STAGES]; first < visible;
         first += stride, now = (now + 1) % STAGES) {
      wait_for_copies<STAGES - 1>();
      const float mine = score(memory.stage(now), heads);
      const int key = first + Keys::scored_key();
      if (key < min(visible, first + TURN)) scores[key] = head == 0 ? mine : scores[key] + mine;
      fetch(now, page, first + STAGES * stride);
      page = page_of(first + (STAGES + 1) * stride);
    }
  }
}
