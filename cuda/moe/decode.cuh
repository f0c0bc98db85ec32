// The GEMM main loop for decode over repacked FP4 experts. Its configuration has:
//
//   Format, N, K, GATED   the weights, as in `gemm/accumulators.cuh`
//   BLOCK_M               rows of activations that a block has room for
//   N_TILES, N_WARPS      a warp's mma tiles of two bands, and the warps along N
//   STRETCH               K is summed in stretches of this length, which are then added in order
//   WARP_SPLITS           the warps along K, each of which takes an equal run of the stretches
//   BLOCK_K, STAGES       what a warp takes of K in one stage, and the stages of its pipeline
//
// Only STRETCH shapes a result's bits. A warp copies its own fragments, and each lane reads back
// the 16 bytes that it copied: 32 values of one row. So shared memory is only a queue for the
// weights, and where all the activations fit beside it, warps do not wait for one another.
//
// A single stage is a warp's whole share, and comes by bulk copies. Unlike a full queue of
// `cp.async`, those do not hold up the shuffles and loads of the blocks that are still routing.
#pragma once

#include "arch/mbarrier.cuh"
#include "common/block.cuh"
#include "gemm/weight_formats.cuh"

template <class C>
class ExpertGemm {
  using Format = C::Format;
  using Chunk = Pack<u32, 4>;
  static constexpr int HALVES = C::GATED ? 2 : 1, BANDS = 2 * C::N_TILES;
  static constexpr int WARP_N = BAND * BANDS / HALVES;
  static constexpr int M_TILES = ceil_div(C::BLOCK_M, 8), TILES = C::N_TILES * M_TILES;
  static constexpr int SPLITS = C::WARP_SPLITS, SPLIT_K = C::K / SPLITS,
                       SPLIT_THREADS = 32 * C::N_WARPS, STRETCHES = C::K / C::STRETCH;
  static constexpr int K_BLOCKS = SPLIT_K / C::BLOCK_K, STAGES = smaller(C::STAGES, K_BLOCKS);
  static constexpr int AHEAD = STAGES == K_BLOCKS ? K_BLOCKS : STAGES - 1;  // Stages in flight.
  static constexpr bool BULK = C::STAGES == 1;
  // Those of a band, and of a band in a stage.
  static constexpr int BAND_FRAGMENTS = C::K / FRAGMENT_K, FRAGMENTS = C::BLOCK_K / FRAGMENT_K;
  static constexpr u32 MATRIX = HALVES * C::N / BAND * BAND_FRAGMENTS;  // An expert's fragments.
  // The scales of a lane's 32 values, and the chunks of a fragment's scales.
  static constexpr int LANE_SCALES = Format::K_TILE_SCALES / 2, SCALE_CHUNKS = 2 * LANE_SCALES;
  static constexpr bool X_RESIDENT = C::BLOCK_M * C::K * sizeof(bf16) <= 8 << 10;
  static constexpr int X_WIDTH = X_RESIDENT ? SPLIT_K : C::BLOCK_K, X_CHUNKS = X_WIDTH / 8;
  static constexpr int X_COPIES = ceil_div(C::BLOCK_M * X_CHUNKS, SPLIT_THREADS);
  // The lanes of a row that have sums.
  static constexpr int ROW_LANES = smaller(ceil_div(C::BLOCK_M, 2), 4);
  static_assert(SPLIT_K % C::STRETCH == 0 && C::STRETCH % C::BLOCK_K == 0);
  static_assert(C::N % (WARP_N * C::N_WARPS) == 0);
  static_assert(32 % (HALVES * FRAGMENTS * SCALE_CHUNKS) == 0 && AHEAD > 0);

  using Sums = Quad[TILES];

  struct Weights {
    Chunk values[BANDS][FRAGMENTS][32];
    Conditional<LANE_SCALES == 1, u8, unsigned short>::Type scales[BANDS][FRAGMENTS][32];
  };

 public:
  static constexpr int BLOCK_N = WARP_N * C::N_WARPS;
  // Without a bound, the compiler works addresses out anew in the loop, to save registers.
  static constexpr int RESIDENT_BLOCKS = (M_TILES > 2   ? 384
                                          : M_TILES > 1 ? 512
                                                        : 640) /
                                         (SPLITS * SPLIT_THREADS);

  struct Shared {
    Chunk x[SPLITS][X_RESIDENT ? 1 : STAGES][C::BLOCK_M][X_CHUNKS];
    Weights weights[SPLITS * C::N_WARPS][STAGES];
    Quad stretches[SPLITS > 1 ? STRETCHES : 1][SPLITS > 1 ? C::N_WARPS * TILES * 8 * ROW_LANES : 1];
    Mbarrier landed[BULK ? SPLITS * C::N_WARPS : 1];
  };

  __device__ ExpertGemm(Shared& shared, int first_n)
      : shared_(shared), first_n_(first_n + n_warp() * WARP_N) {
    if (!BULK) return;
    if (lane() == 0) shared.landed[warp()].init();
    __syncwarp();
  }

  // Starts on the activations. `row_of(m)` is the row of `x` for the block's m-th, or negative. An
  // absent row's column keeps whatever was there, which reaches no other column.
  __device__ void fetch_rows(const bf16* x, auto row_of) {
    x_ = reinterpret_cast<const Chunk*>(x) + split() * (SPLIT_K / 8);
#pragma unroll
    for (int i = 0; i < X_COPIES; ++i) {
      const int m = x_item(i) / X_CHUNKS, chunk = x_item(i) % X_CHUNKS;
      const int row = m < C::BLOCK_M ? row_of(m) : -1;
      x_chunks_[i] = row < 0 ? -1 : row * (C::K / 8) + chunk;
    }
#pragma unroll
    for (int k_block = 0; k_block < (X_RESIDENT ? 1 : AHEAD); ++k_block) fetch_x(k_block);
  }

  // Starts on the weights, after `fetch_rows`. A single stage may also come before it, and be
  // fetched again after `abandon`.
  __device__ void fetch_expert(const PackedWeights& weights, u32 expert) {
    const u32 first = first_n_ / BAND * BAND_FRAGMENTS + split() * (SPLIT_K / FRAGMENT_K);
    if constexpr (BULK) {
      fetch_whole(weights, u64(uniform(expert)) * MATRIX + u32(uniform(first)));
    } else {
      start_pipeline(weights, expert, first);
    }
#pragma unroll
    for (int half = 0; half < HALVES; ++half)
      factors_[half] =
          Format::FACTORS ? load_weight(weights.factors + expert * HALVES + half) : 1.f;
  }

  // `epilogue(m, n, value, up)` gets one output, also of absent rows. If GATED, `value` is the
  // gate. `near_end` is called once, when the last of the block's weights are about to arrive.
  // There is a barrier of the block before the first epilogue. If the block `is_half_empty`, the
  // later half of its rows are absent.
  __device__ void run(auto epilogue, auto near_end, bool is_half_empty = false) {
    if (BULK) commit_copies();  // Those of the activations.
    if (X_RESIDENT) {
      wait_for_copies<AHEAD - 1>();
      sync_split();
    }
    Sums totals = {}, sums = {};
    // Unrolled, a stage's place is a constant. Where a few tiles are split, short code counts for
    // more.
#pragma unroll(SPLITS > 1 && STAGES == K_BLOCKS ? 1 : STAGES)
    for (u32 k_block = 0; k_block < K_BLOCKS; ++k_block) {
      if (BULK) wait_for_whole();
      if (k_block == larger(K_BLOCKS - 2, 0)) near_end();
      wait_for_copies<AHEAD - 1>();
      // This stage has landed for all who read it, and they are done with the spent one.
      X_RESIDENT ? __syncwarp() : sync_split();
      if (AHEAD < K_BLOCKS && k_block + AHEAD < K_BLOCKS) {
        fetch_weights(k_block + AHEAD);
        if (!X_RESIDENT) fetch_x(k_block + AHEAD);
      }
      commit_copies();
      if (M_TILES > 1 && is_half_empty) {
        add_stage<ceil_div(M_TILES, 2)>(sums, k_block);
      } else {
        add_stage<M_TILES>(sums, k_block);
      }
      constexpr u32 STRETCH_BLOCKS = C::STRETCH / C::BLOCK_K;
      if (STRETCHES > 1 && (k_block + 1) % STRETCH_BLOCKS == 0)
        end_stretch(sums, totals, (split() * K_BLOCKS + k_block) / STRETCH_BLOCKS);
    }
    emit(STRETCHES > 1 ? totals : sums, epilogue);
  }

  // For a block that will not use what it has fetched. Copies must not outlive their place.
  __device__ void abandon() const {
    commit_copies();
    wait_for_copies<0>();
    if (BULK && fetches_ > 0) {
      wait_for_whole();
      __syncwarp();  // The next phase must not end before all lanes have seen this one.
    }
  }

 private:
  __device__ static int n_warp() { return threadIdx.x / 32 % C::N_WARPS; }
  __device__ static int split() { return SPLITS == 1 ? 0 : threadIdx.x / SPLIT_THREADS; }
  __device__ static void sync_split() { C::N_WARPS > 1 ? __syncthreads() : __syncwarp(); }
  __device__ static u32 x_item(int i) { return i * SPLIT_THREADS + threadIdx.x % SPLIT_THREADS; }

  // Eight lanes read every fourth chunk of two rows, and must meet no bank twice. A chunk stays in
  // its line: a copy whose lanes were scattered would ask L2 for each chunk apart.
  __device__ static u32 swizzle(u32 row, u32 chunk) {
    return chunk ^ (chunk / 8 % 2 + row % 2 * 2);
  }

  // How many fragments one of the warp's bands lies behind its first.
  __device__ static u32 start_of(u32 band) {
    return (band % HALVES * (C::N / BAND) + band / HALVES) * BAND_FRAGMENTS;
  }

  __device__ void fetch_x(u32 k_block) const {
#pragma unroll
    for (int i = 0; i < X_COPIES; ++i) {
      if (x_chunks_[i] < 0) continue;
      const u32 m = x_item(i) / X_CHUNKS, chunk = x_item(i) % X_CHUNKS;
      copy_async<16>(&shared_.x[split()][k_block % STAGES][m][swizzle(m, chunk)],
                     x_ + k_block * X_CHUNKS + u32(x_chunks_[i]));
    }
  }

  // From the fragment `first` of the whole stack on.
  __device__ void fetch_whole(const PackedWeights& weights, u64 first) {
    constexpr u32 VALUES = 32 * sizeof(Chunk), SCALES = SCALE_CHUNKS * sizeof(Chunk);
    Weights& to = shared_.weights[uniform(warp())][0];
    Mbarrier& landed = shared_.landed[uniform(warp())];
    ++fetches_;
    if (lane() > 0) return;
    landed.arrive_and_expect(sizeof(Weights));
#pragma unroll
    for (int band = 0; band < BANDS; ++band) {
      const u64 from = first + start_of(band);
      landed.copy_weights(to.values[band], weights.values + from * VALUES, FRAGMENTS * VALUES);
      landed.copy_weights(to.scales[band], weights.scales + from * SCALES, FRAGMENTS * SCALES);
    }
  }

  __device__ void wait_for_whole() const { shared_.landed[warp()].wait(fetches_ - 1); }

  // From the fragment `first` of the expert on.
  __device__ void start_pipeline(const PackedWeights& weights, u32 expert, u32 first) {
    constexpr u32 STAGE_SCALES = FRAGMENTS * SCALE_CHUNKS;
    const u32 of_values = first * 32 + lane(),
              of_scales =
                  (first + start_of(lane() / STAGE_SCALES)) * SCALE_CHUNKS + lane() % STAGE_SCALES;
    values_ = opaque(reinterpret_cast<const Chunk*>(weights.values) +
                     (u64(expert) * (MATRIX * 32) + of_values));
    scales_ = opaque(reinterpret_cast<const Chunk*>(weights.scales) +
                     (u64(expert) * (MATRIX * SCALE_CHUNKS) + of_scales));
#pragma unroll
    for (int k_block = 0; k_block < AHEAD; ++k_block) {
      fetch_weights(k_block);
      commit_copies();
    }
  }

  __device__ void fetch_weights(u32 k_block) const {
    constexpr int STAGE_SCALES = FRAGMENTS * SCALE_CHUNKS;
    // The stage is part of the place: as an offset it could lie in a uniform register.
    const EvictFirstCopies copies(&shared_.weights[warp()][k_block % STAGES].values[0][0][lane()]);
    const u32 first = k_block * FRAGMENTS;
    const Chunk *values = values_ + first * 32, *scales = scales_ + first * SCALE_CHUNKS;
#pragma unroll
    for (int i = 0; i < BANDS * FRAGMENTS; ++i) {
      copies.start(i * 32 * sizeof(Chunk),
                   values + i64(start_of(i / FRAGMENTS) + i % FRAGMENTS) * 32);
    }
#pragma unroll
    for (int chunk = 0; chunk < BANDS * STAGE_SCALES; chunk += 32) {
      if (chunk + lane() >= BANDS * STAGE_SCALES) continue;
      copies.start(sizeof(Weights::values) + chunk * sizeof(Chunk),
                   scales + i64(start_of(chunk / STAGE_SCALES)) * SCALE_CHUNKS);
    }
  }

  // To the first USED tiles of rows.
  template <int USED>
  __device__ void add_stage(Sums& sums, u32 k_block) const {
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; ++fragment)
      add_fragment<USED>(sums, k_block, fragment);
  }

  template <int USED>
  __device__ void add_fragment(Sums& sums, u32 k_block, int fragment) const {
    const u32 stage = k_block % STAGES;
    const Weights& weights = shared_.weights[warp()][stage];
    const auto& rows = shared_.x[split()][X_RESIDENT ? 0 : stage];
    const u32 first_chunk = 16 * ((X_RESIDENT ? k_block * FRAGMENTS : 0) + fragment);
    Chunk codes[BANDS];
    Pack<u32, 2> multipliers[BANDS];
#pragma unroll
    for (int band = 0; band < BANDS; ++band) {
      codes[band] = weights.values[band][fragment][lane()];
      multipliers[band] = Format::multipliers(weights.scales[band][fragment][lane()]);
    }
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const u32 row = g() % C::BLOCK_M;
      const Chunk* first = &rows[0][0] + opaque(row * X_CHUNKS + swizzle(row, 4 * t() + word));
      Chunk x[USED];
#pragma unroll
      for (int m = 0; m < USED; ++m) x[m] = first[8 * m * X_CHUNKS + first_chunk];
#pragma unroll
      for (int n = 0; n < C::N_TILES; ++n) {
        const auto dequantise = [&](int band) {
          return dequantise_e2m1(codes[band][word], multipliers[band][word / 2]);
        };
        const auto top = dequantise(2 * n), bottom = dequantise(2 * n + 1);
#pragma unroll
        for (int i = 0; i < 2 * USED; ++i) {
          const int m = i % USED, j = i / USED * 2;
          mma(sums[n * M_TILES + m].at, top[j], bottom[j], top[j + 1], bottom[j + 1], x[m][j],
              x[m][j + 1]);
        }
      }
    }
  }

  __device__ Quad& partial_sums(int stretch, int tile) const {
    return shared_.stretches[stretch][((n_warp() * TILES + tile) * 8 + g()) * ROW_LANES + t()];
  }

  __device__ static void add(Quad& total, const Quad part) {
#pragma unroll
    for (int i = 0; i < 4; ++i) total[i] += part[i];
  }

  __device__ void end_stretch(Sums& sums, Sums& totals, int stretch) const {
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      if (SPLITS == 1) add(totals[tile], sums[tile]);
      if (SPLITS > 1 && t() < ROW_LANES) partial_sums(stretch, tile) = sums[tile];
      sums[tile] = {};
    }
  }

  // The splits take turns to add up a tile.
  __device__ void emit(Sums& totals, auto epilogue) const {
    if (SPLITS > 1) __syncthreads();
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      if (tile % SPLITS != split() || t() >= ROW_LANES) continue;
      Quad& total = totals[tile];
#pragma unroll
      for (int stretch = 0; SPLITS > 1 && stretch < STRETCHES; ++stretch)
        add(total, partial_sums(stretch, tile));
#pragma unroll
      for (int i = 0; i < smaller(C::BLOCK_M, 2); ++i) {
        const float top = total[i] * (Format::RESTORE * factors_[0]),
                    bottom = total[2 + i] * (Format::RESTORE * factors_[HALVES - 1]);
        const int m = tile % M_TILES * 8 + 2 * t() + i,
                  n = first_n_ + tile / M_TILES * (2 * BAND / HALVES) + g();
        epilogue(m, n, top, bottom);
        if (!C::GATED) epilogue(m, n + BAND, bottom, bottom);
      }
    }
  }

  Shared& shared_;
  const u32 first_n_;
  u32 fetches_ = 0;  // By bulk copies.
  const Chunk *x_, *values_, *scales_;
  int x_chunks_[X_COPIES];
  float factors_[HALVES];
};
