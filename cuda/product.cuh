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
// Weights are the 16-row operand of the mma, so that a lone token wastes only 8 columns. Rows are
// shuffled on their way into shared memory so that each lane ends with adjacent outputs.
#pragma once

#include "weight_formats.cuh"

using Format = FORMAT;

constexpr int SLAB = 64;
constexpr int HALVES = GATED ? 2 : 1;
constexpr int WARP_ROWS = 16 * WEIGHT_TILES;
constexpr int BLOCK_ROWS = WARP_ROWS * WEIGHT_WARPS;
constexpr int BLOCK_OUTPUTS = BLOCK_ROWS / HALVES;
constexpr int BLOCK_TOKENS = 8 * TOKEN_TILES * TOKEN_WARPS;
constexpr int LANE_OUTPUTS = 2 * WEIGHT_TILES / HALVES;
constexpr int ROUNDS = INPUTS / DEPTH;

constexpr int ROW_BYTES = INPUTS * Format::BITS / 8;
constexpr int ROW_SCALES = Format::ROW_SCALE_RUN ? INPUTS / Format::ROW_SCALE_RUN : 0;
constexpr int STAGE_SCALES = ROW_SCALES / ROUNDS;

static_assert(WARPS == WEIGHT_WARPS * TOKEN_WARPS * SPLITS);
static_assert(INPUTS % DEPTH == 0 && DEPTH % (SLAB * SPLITS) == 0 && STAGES >= 2);
static_assert(STAGE_SCALES % 4 == 0, "cp.async moves at least four bytes");

// ROWS rows of a stage. Their 16-byte chunks are permuted so that the lanes that read one slab of
// neighbouring rows meet no bank twice.
template <int ROWS, int BITS>
struct StageRows {
  static constexpr int PITCH = DEPTH * BITS / 8;
  static constexpr int CHUNKS = PITCH / 16;
  u8 bytes[ROWS][PITCH];

  __device__ u8* at(int row, int byte) {
    constexpr int LINE = smaller(PITCH, 128), SLAB_BYTES = SLAB * BITS / 8;
    const int twist = BITS == 16 ? row % 2 * 16 : row * LINE / 128 * SLAB_BYTES % LINE;
    return &bytes[row][byte ^ twist];
  }
};

struct Stage {
  StageRows<BLOCK_TOKENS, 16> tokens;
  StageRows<BLOCK_ROWS, Format::BITS> weights;
  u8 scales[BLOCK_ROWS][STAGE_SCALES ? STAGE_SCALES : 4];
};

using Sums = float[WEIGHT_TILES][TOKEN_TILES][4];

struct ProductMemory {
  union {
    Stage stages[STAGES];
    // Later splits leave their sums here, once the stages are drained.
    float handed[SPLITS > 1 ? SPLITS - 1 : 1][SPLITS > 1 ? sizeof(Sums) / 4 : 1][THREADS / SPLITS];
  };
  u8 block_scales[WEIGHT_WARPS][HALVES][INPUTS / 128];
};

// Calls `visit(i, row, column)` for this thread's share of ROWS x COLUMNS items; i counts its calls.
template <int ROWS, int COLUMNS, class Visit>
__device__ inline void for_each_item(Visit visit) {
#pragma unroll
  for (int i = 0; i < ceil_div(ROWS * COLUMNS, THREADS); ++i) {
    const u32 item = threadIdx.x + i * THREADS;
    if (ROWS * COLUMNS % THREADS == 0 || item < ROWS * COLUMNS) {
      visit(i, item / COLUMNS, item % COLUMNS);
    }
  }
}

class Product {
 public:
  // Starts fetching outputs `first_output` onwards of one matrix of a stack. Reads only weights.
  __device__ Product(const PackedWeights& weights, int matrix, int first_output)
      : memory_(shared_memory<ProductMemory>()),
        values_(weights.values + i64(matrix) * HALVES * OUTPUTS * ROW_BYTES),
        scales_(weights.scales + i64(matrix) * HALVES * OUTPUTS * ROW_SCALES),
        first_output_(first_output) {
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
      for_each_item<WEIGHT_WARPS * HALVES, INPUTS / 128>([&](int, int part, int column) {
        const int warp = part / HALVES, half = part % HALVES;
        const int row = matrix_row(warp * WARP_ROWS + half * 8);
        memory_.block_scales[warp][half][column] =
            load_weight(weights.scales + row / 128 * (INPUTS / 128) + column);
      });
    }
  }

  // `input_of(token)` gives the inputs of each of the block's tokens, or null for one that is
  // absent. `emit(token, output, values, up)` gets LANE_OUTPUTS adjacent results, also of absent
  // tokens and past the last output; if GATED, `values` is the gate and `up` the other half.
  template <class InputOf, class Emit>
  __device__ void run(InputOf input_of, Emit emit) {
    const bf16* inputs[ceil_div(BLOCK_TOKENS * TOKEN_CHUNKS, THREADS)];
    for_each_item<BLOCK_TOKENS, TOKEN_CHUNKS>(
        [&](int i, int token, int) { inputs[i] = input_of(token); });
    // An absent token's column keeps whatever was there, which reaches no other column.
    const auto fetch_tokens = [&](Stage& stage, int round) {
      for_each_item<BLOCK_TOKENS, TOKEN_CHUNKS>([&](int i, int token, int chunk) {
        if (!inputs[i]) return;
        copy_async<16>(stage.tokens.at(token, 16 * chunk), inputs[i] + round * DEPTH + 8 * chunk);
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
  static constexpr int TOKEN_CHUNKS = decltype(Stage::tokens)::CHUNKS;

  __device__ static int weight_warp() { return threadIdx.x / 32 % WEIGHT_WARPS; }
  __device__ static int token_warp() { return threadIdx.x / 32 / WEIGHT_WARPS % TOKEN_WARPS; }
  __device__ static int split() { return SPLITS == 1 ? 0 : threadIdx.x / (THREADS / SPLITS); }

  // The matrix row that belongs in a row of the stage. Rows past the end repeat the last.
  __device__ int matrix_row(u32 row) const {
    const int warp = row / WARP_ROWS, tile = row % WARP_ROWS / 16, half = row / 8 % 2, g = row % 8;
    int output = first_output_ + (warp * 8 + g) * LANE_OUTPUTS + (GATED ? tile : 2 * tile + half);
    if (OUTPUTS % BLOCK_OUTPUTS) output = min(output, OUTPUTS - 1);
    return GATED ? half * OUTPUTS + output : output;
  }

  __device__ void fetch_weights(Stage& stage, int round) const {
    using Rows = decltype(stage.weights);
    for_each_item<BLOCK_ROWS, Rows::CHUNKS>([&](int, int row, int chunk) {
      copy_async<16>(stage.weights.at(row, 16 * chunk),
                     values_ + i64(matrix_row(row)) * ROW_BYTES + round * Rows::PITCH + 16 * chunk);
    });
    if constexpr (STAGE_SCALES > 0) {
      constexpr int UNIT = smaller(STAGE_SCALES, 16);
      for_each_item<BLOCK_ROWS, STAGE_SCALES / UNIT>([&](int, int row, int unit) {
        const u8* from = scales_ + i64(matrix_row(row)) * ROW_SCALES + round * STAGE_SCALES;
        copy_async<UNIT>(&stage.scales[row][UNIT * unit], from + UNIT * unit);
      });
    }
  }

  __device__ void add_slab(Sums& sums, Stage& stage, int round, int slab) const {
    constexpr int WORDS = Format::BITS / 4;  // Of eight values.
    const int g = threadIdx.x % 32 / 4, input = slab * SLAB + threadIdx.x % 4 * 16;

    Pack<Pack<u32, WORDS>, 2> raw[WEIGHT_TILES][2];
    u32 multipliers[WEIGHT_TILES][2];
#pragma unroll
    for (int i = 0; i < 2 * WEIGHT_TILES; ++i) {
      const int row = weight_warp() * WARP_ROWS + 8 * i + g, byte = input * Format::BITS / 8;
      auto& mine = raw[i / 2][i % 2];
      if constexpr (WORDS == 4) {
        mine[0] = load_pack<u32, 4>(stage.weights.at(row, byte));
        mine[1] = load_pack<u32, 4>(stage.weights.at(row, byte + 16));
      } else {
        mine = load_pack<Pack<u32, WORDS>, 2>(stage.weights.at(row, byte));
      }
      u32 scale = 0;
      if constexpr (Format::BLOCK_SCALES) {
        scale = memory_.block_scales[weight_warp()][i % HALVES][(round * DEPTH + input) / 128];
      } else if constexpr (STAGE_SCALES > 0) {
        scale = stage.scales[row][input / Format::ROW_SCALE_RUN];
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
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const int output = first_output_ + (weight_warp() * 8 + g) * LANE_OUTPUTS;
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
