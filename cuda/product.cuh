// One block's tile of a matrix product: bf16 tokens against weights as they lie in memory.
//
// Specialised by FORMAT, INPUTS, OUTPUTS and GATED (the matrix is a gate on top of an up
// projection, and a lane gets both for its outputs), and by the tiling:
//
//   WEIGHT_TILES, TOKEN_TILES   a warp's tiles of 16 weight rows, and of 8 tokens
//   WEIGHT_WARPS, TOKEN_WARPS   warps along each
//   SPLITS                      warps along the sum
//   DEPTH, STAGES               inputs in one stage of the copy pipeline, and stages
//
// The sum runs over slabs of 64 inputs. Split s adds slabs s, s + SPLITS, ... in order, and the
// splits are then added in order. So SPLITS alone shapes a result's bits, and the rest of the
// tiling is free to follow the batch.
//
// Weights are the 16-row operand of the mma, so that a lone token wastes only 8 columns. Which
// row stands where in that operand is free, so each lane is given adjacent outputs to store.
#pragma once

#include "weight_formats.cuh"

using Format = FORMAT;

constexpr int SLAB = 64;
constexpr int HALVES = GATED ? 2 : 1;
constexpr int BLOCK_TOKENS = 8 * TOKEN_TILES * TOKEN_WARPS;
constexpr int LANE_OUTPUTS = 2 * WEIGHT_TILES / HALVES;
constexpr int BLOCK_OUTPUTS = 8 * LANE_OUTPUTS * WEIGHT_WARPS;
constexpr int ROUNDS = INPUTS / DEPTH;

constexpr int ROW_BYTES = INPUTS * Format::BITS / 8;
constexpr int BLOCK_SCALES = Format::BLOCK_SCALES ? INPUTS / 128 : 1;
constexpr int ROW_SCALES = INPUTS / SLAB * Format::SLAB_SCALES;
constexpr int STAGE_SCALES = ROW_SCALES / ROUNDS;
constexpr int SCALE_UNITS = STAGE_SCALES > 16 ? STAGE_SCALES / 16 : 1;  // Copies for a row.
constexpr int SCALE_UNIT = STAGE_SCALES ? STAGE_SCALES / SCALE_UNITS : 4;

static_assert(WARPS == WEIGHT_WARPS * TOKEN_WARPS * SPLITS);
static_assert(INPUTS % DEPTH == 0 && DEPTH % (SLAB * SPLITS) == 0 && STAGES >= 2);
static_assert(STAGE_SCALES % 4 == 0, "cp.async moves at least four bytes");

// ROWS rows of a stage, of which a lane reads RUN adjacent ones. The 16-byte chunks are permuted so
// that neighbouring lanes, reading one slab of their rows, meet no bank twice.
template <int ROWS, int RUN, int BITS>
struct StageRows {
  static constexpr u32 PITCH = DEPTH * BITS / 8;
  static constexpr int CHUNKS = PITCH / 16;
  u8 bytes[ROWS / RUN][RUN * PITCH];

  __device__ u8* at(u32 row, u32 byte) {
    constexpr u32 LINE = smaller(RUN * PITCH, 128), SLAB_BYTES = SLAB * BITS / 8;
    const u32 run = row / RUN;
    const u32 twist = BITS == 16 ? run % 2 * 16 : run * LINE / 128 * SLAB_BYTES % LINE;
    return &bytes[run][(row % RUN * PITCH + byte) ^ twist];
  }
};

struct alignas(128) Stage {
  using Tokens = StageRows<BLOCK_TOKENS, 1, 16>;
  using Weights = StageRows<BLOCK_OUTPUTS, LANE_OUTPUTS, Format::BITS>;
  Tokens tokens;
  Weights weights[HALVES];
  // Each lane's rows, and a unit of padding that sets the next lane's on other banks.
  u8 scales[HALVES][8 * WEIGHT_WARPS][LANE_OUTPUTS * STAGE_SCALES + SCALE_UNIT];

  __device__ u8* scales_of(int half, u32 row) {
    return scales[half][row / LANE_OUTPUTS] + row % LANE_OUTPUTS * STAGE_SCALES;
  }
};

using Sums = float[WEIGHT_TILES][TOKEN_TILES][4];

struct ProductMemory {
  union {
    Stage stages[STAGES];
    // Later splits leave their sums here, once the stages are drained.
    float handed[SPLITS > 1 ? SPLITS - 1 : 1][SPLITS > 1 ? sizeof(Sums) / 4 : 1][THREADS / SPLITS];
  };
  u8 block_scales[WEIGHT_WARPS][HALVES][BLOCK_SCALES];
};

// Calls `visit(i, row, column)` for this thread's share of ROWS x COLUMNS items. A thread's rows
// lie a constant apart, so their addresses need one register between them; i counts them.
template <int ROWS, int COLUMNS, class Visit>
__device__ inline void for_each_item(Visit visit) {
  constexpr int ACROSS = smaller(COLUMNS & -COLUMNS, THREADS), DOWN = THREADS / ACROSS;
#pragma unroll
  for (int i = 0; i < ceil_div(ROWS, DOWN); ++i) {
    const u32 row = threadIdx.x / ACROSS + i * DOWN;
    if (ROWS % DOWN != 0 && row >= ROWS) continue;
#pragma unroll
    for (int column = 0; column < COLUMNS; column += ACROSS) {
      visit(i, row, threadIdx.x % ACROSS + column);
    }
  }
}

class Product {
 public:
  // Starts fetching outputs `first_output` onwards of one matrix of a stack. Reads only weights.
  __device__ Product(const PackedWeights& weights, int matrix, int first_output)
      : memory_(shared_memory<ProductMemory>()), first_output_(first_output) {
    const i64 first_row = i64(matrix) * HALVES * OUTPUTS + first_output;
    values_ = weights.values + first_row * ROW_BYTES;
    scales_ = weights.scales + first_row * ROW_SCALES;
#pragma unroll
    for (int round = 0; round < smaller(STAGES - 1, ROUNDS); ++round) {
      fetch_weights(memory_.stages[round], round);
    }
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
      factors_[half] = Format::RESTORE;
      if (Format::FACTORS) factors_[half] *= load_weight(weights.factors + matrix * HALVES + half);
    }
    if constexpr (Format::BLOCK_SCALES) {
      for (int i = threadIdx.x; i < WEIGHT_WARPS * HALVES * BLOCK_SCALES; i += THREADS) {
        const int column = i % BLOCK_SCALES, half = i / BLOCK_SCALES % HALVES;
        const int warp = i / BLOCK_SCALES / HALVES;
        const int row = half * OUTPUTS + min(first_output + 8 * LANE_OUTPUTS * warp, OUTPUTS - 1);
        memory_.block_scales[warp][half][column] =
            load_weight(weights.scales + row / 128 * BLOCK_SCALES + column);
      }
    }
  }

  // `row_of(token)` gives the row of `x` for each of the block's tokens, or a negative number for
  // one that is absent. `emit(token, output, values, up)` gets LANE_OUTPUTS adjacent results, also
  // of absent tokens and past the last output; if GATED, `values` is the gate and `up` the rest.
  template <class RowOf, class Emit>
  __device__ void run(const bf16* x, RowOf row_of, Emit emit) {
    int rows[ceil_div(BLOCK_TOKENS * TOKEN_CHUNKS, THREADS)];
    for_each_item<BLOCK_TOKENS, TOKEN_CHUNKS>(
        [&](int i, int token, int) { rows[i] = row_of(token); });
    // An absent token's column keeps whatever was there, which reaches no other column.
    const auto fetch_tokens = [&](Stage& stage, int round) {
      for_each_item<BLOCK_TOKENS, TOKEN_CHUNKS>([&](int i, int token, int chunk) {
        if (rows[i] < 0) return;
        copy_async<16>(stage.tokens.at(token, 16 * chunk),
                       x + round * DEPTH + 8 * chunk + i64(rows[i]) * INPUTS);
      });
    };
#pragma unroll
    for (int round = 0; round < STAGES - 1; ++round) {
      if (round < ROUNDS) fetch_tokens(memory_.stages[round], round);
      commit_copies();
    }

    Sums sums = {};
    for (int round = 0, now = 0, spent = STAGES - 1; round < ROUNDS; ++round) {
      wait_for_copies<STAGES - 2>();
      __syncthreads();  // This round has landed for all, and all are done with the spent stage.
      if (round + STAGES - 1 < ROUNDS) {
        fetch_weights(memory_.stages[spent], round + STAGES - 1);
        fetch_tokens(memory_.stages[spent], round + STAGES - 1);
      }
      commit_copies();
#pragma unroll
      for (int i = 0; i < DEPTH / SLAB / SPLITS; ++i) {
        add_slab(sums, memory_.stages[now], round, i * SPLITS + split());
      }
      spent = now;
      now = now + 1 == STAGES ? 0 : now + 1;
    }

    if constexpr (SPLITS > 1) add_splits(sums);
    if (split() == 0) emit_sums(sums, emit);
  }

 private:
  static constexpr int TOKEN_CHUNKS = Stage::Tokens::CHUNKS;

  __device__ static int weight_warp() { return threadIdx.x / 32 % WEIGHT_WARPS; }
  __device__ static int token_warp() { return threadIdx.x / 32 / WEIGHT_WARPS % TOKEN_WARPS; }
  __device__ static int split() { return SPLITS == 1 ? 0 : threadIdx.x / (THREADS / SPLITS); }

  // The first of this lane's outputs, counted within the block.
  __device__ static int lane_output() {
    return (weight_warp() * 8 + threadIdx.x % 32 / 4) * LANE_OUTPUTS;
  }

  // Like an absent token, a row past the last output is not fetched and reaches no other.
  __device__ void fetch_weights(Stage& stage, int round) const {
    const auto exists = [&](int row) {
      return OUTPUTS % BLOCK_OUTPUTS == 0 || first_output_ + row < OUTPUTS;
    };
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
      const u8* values = values_ + i64(half) * OUTPUTS * ROW_BYTES + round * Stage::Weights::PITCH;
      for_each_item<BLOCK_OUTPUTS, Stage::Weights::CHUNKS>([&](int, int row, int chunk) {
        if (!exists(row)) return;
        copy_async<16>(stage.weights[half].at(row, 16 * chunk),
                       values + i64(row) * ROW_BYTES + 16 * chunk);
      });
      if constexpr (STAGE_SCALES > 0) {
        const u8* scales = scales_ + i64(half) * OUTPUTS * ROW_SCALES + round * STAGE_SCALES;
        for_each_item<BLOCK_OUTPUTS, SCALE_UNITS>([&](int, int row, int unit) {
          if (!exists(row)) return;
          copy_async<SCALE_UNIT>(stage.scales_of(half, row) + SCALE_UNIT * unit,
                                 scales + i64(row) * ROW_SCALES + SCALE_UNIT * unit);
        });
      }
    }
  }

  __device__ void add_slab(Sums& sums, Stage& stage, int round, int slab) const {
    constexpr int WORDS = Format::BITS / 4;  // Of eight values.
    const u32 g = threadIdx.x % 32 / 4, input = slab * SLAB + threadIdx.x % 4 * 16;

    Pack<Pack<u32, WORDS>, 2> raw[WEIGHT_TILES][2];
    u32 multipliers[WEIGHT_TILES][2];
#pragma unroll
    for (int i = 0; i < 2 * WEIGHT_TILES; ++i) {
      const int half = i % HALVES, row = lane_output() + i / HALVES;
      const u32 byte = input * Format::BITS / 8;
      auto& mine = raw[i / 2][i % 2];
      if constexpr (WORDS == 4) {  // Two chunks, which the twist may swap.
        mine[0] = load_pack<u32, WORDS>(stage.weights[half].at(row, byte));
        mine[1] = load_pack<u32, WORDS>(stage.weights[half].at(row, byte + 16));
      } else {
        mine = load_pack<Pack<u32, WORDS>, 2>(stage.weights[half].at(row, byte));
      }
      u32 scale = 0;
      if constexpr (Format::BLOCK_SCALES) {
        scale = memory_.block_scales[weight_warp()][half][(round * DEPTH + input) / 128];
      } else if constexpr (STAGE_SCALES > 0) {
        scale = stage.scales_of(half, row)[input * STAGE_SCALES / DEPTH];
      }
      multipliers[i / 2][i % 2] = Format::multiplier(scale);
    }

#pragma unroll
    for (int eight = 0; eight < 2; ++eight) {
      Pack<u32, 4> x[TOKEN_TILES];
#pragma unroll
      for (int n = 0; n < TOKEN_TILES; ++n) {
        const int token = (token_warp() * TOKEN_TILES + n) * 8 + g;
        x[n] = Format::match(load_pack<u32, 4>(stage.tokens.at(token, 2 * input + 16 * eight)));
      }
#pragma unroll
      for (int m = 0; m < WEIGHT_TILES; ++m) {
        const auto top = Format::widen(raw[m][0][eight], multipliers[m][0]);
        const auto bottom = Format::widen(raw[m][1][eight], multipliers[m][1]);
#pragma unroll
        for (int k = 0; k < 4; k += 2) {
#pragma unroll
          for (int n = 0; n < TOKEN_TILES; ++n) {
            mma(sums[m][n], top[k], bottom[k], top[k + 1], bottom[k + 1], x[n][k], x[n][k + 1]);
          }
        }
      }
    }
  }

  __device__ void add_splits(Sums& sums) const {
    constexpr int COUNT = sizeof(Sums) / 4;
    float* flat = &sums[0][0][0];
    const int thread = threadIdx.x % (THREADS / SPLITS);
    __syncthreads();  // `handed` lies over the stage that slower warps still read.
    if (split() > 0) {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) memory_.handed[split() - 1][i][thread] = flat[i];
    }
    __syncthreads();
    if (split() > 0) return;
#pragma unroll
    for (int other = 0; other < SPLITS - 1; ++other) {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) flat[i] += memory_.handed[other][i][thread];
    }
  }

  template <class Emit>
  __device__ void emit_sums(const Sums& sums, Emit emit) const {
    const int t = threadIdx.x % 4, output = first_output_ + lane_output();
#pragma unroll
    for (int i = 0; i < 2 * TOKEN_TILES; ++i) {
      const int n = i / 2, odd = i % 2;
      Pack<float, LANE_OUTPUTS> values[HALVES];
#pragma unroll
      for (int j = 0; j < 2 * WEIGHT_TILES; ++j) {
        values[j % HALVES][j / HALVES] = sums[j / 2][n][j % 2 * 2 + odd] * factors_[j % HALVES];
      }
      emit((token_warp() * TOKEN_TILES + n) * 8 + 2 * t + odd, output, values[0],
           values[HALVES - 1]);
    }
  }

  ProductMemory& memory_;
  const u8* values_;
  const u8* scales_;
  int first_output_;
  float factors_[HALVES];
};

using Outputs = Pack<float, LANE_OUTPUTS>;

// `share` times the clamped SwiGLU. The gate is clamped from above only; NaN passes through.
__device__ inline Outputs swiglu(Outputs gate, const Outputs& up, float limit, float share) {
#pragma unroll
  for (int i = 0; i < LANE_OUTPUTS; ++i) {
    const float g = gate[i] > limit ? limit : gate[i];
    const float u = fabsf(up[i]) > limit ? copysignf(limit, up[i]) : up[i];
    gate[i] = g * sigmoid(g) * u * share;
  }
  return gate;
}

// Stores those of a lane's outputs that exist.
template <class T>
__device__ inline void store_outputs(T* row, int output, const Outputs& values) {
  if constexpr (OUTPUTS % LANE_OUTPUTS == 0) {
    if (output < OUTPUTS) store(row + output, values);
  } else {
#pragma unroll
    for (int i = 0; i < LANE_OUTPUTS; ++i) {
      if (output + i < OUTPUTS) store(row + output + i, Pack<float, 1>{values[i]});
    }
  }
}
