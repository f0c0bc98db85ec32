// The GEMM main loop for a few decode rows. A block holds all its weights before its activations
// exist, part of them dequantised, so that little is left to do after the wait.
//
// It makes the partial sums of `decode.cuh` without a cluster, and adds them in the same order, so
// it gives the same bits. Its configuration also has:
//
//   Gemv::OCTETS    a warp's weight rows, in eights. If GATED, they are the gate's and the up's
//   Gemv::AHEAD     the steps, of two k-tiles each, that are dequantised before the wait
//   Gemv::STAGES_X  whether the activations lie in shared memory. Otherwise lanes load their own
#pragma once

#include "arch/mbarrier.cuh"
#include "gemm/accumulators.cuh"

template <class C>
class Gemv {
  using Format = C::Format;
  static constexpr int HALVES = C::GATED ? 2 : 1, OCTETS = C::Gemv::OCTETS, M = C::BLOCK_M;
  static constexpr int SPLITS = C::WARP_SPLITS, STEPS = C::K / 128 / SPLITS;
  static constexpr int AHEAD = smaller(C::Gemv::AHEAD, STEPS);
  static constexpr bool STAGES_X = C::Gemv::STAGES_X;
  // A piece is the adjacent weight rows of one half that stand at one row of the mma's operand.
  static constexpr int PIECES = 8 * HALVES, PIECE_ROWS = OCTETS / HALVES * C::N_WARPS;
  static constexpr int ROW_BYTES = C::K * Format::BITS / 8;
  static_assert(M <= 8 && STEPS <= 16 && C::K % (128 * SPLITS) == 0 && OCTETS >= HALVES);
  static_assert(C::CLUSTER_SPLITS == 1 && Format::K_TILE_SCALES == 0);

  // A lane's weights for one step: by octet, then by k-tile and by eight values.
  using Fragments = Pack<u32, 4>[OCTETS][4];

 public:
  static constexpr int BLOCK_N = 8 * PIECE_ROWS, THREADS = 32 * C::N_WARPS * SPLITS;
  static constexpr int RESIDENT_BLOCKS = AHEAD > 0 ? 2 : 0;
  static_assert(!Format::BLOCK_SCALES || 128 % BLOCK_N == 0);

  // The padding sets neighbouring lanes on other banks.
  struct Shared {
    alignas(128) u8 weights[PIECES][PIECE_ROWS * ROW_BYTES + (Format::BITS == 8 ? 64 : 16)];
    bf16 x[M][STAGES_X ? C::K + 8 : 8];
    float partial_sums[SPLITS][HALVES][M][BLOCK_N];
    Mbarrier loaded;
  };

  __device__ Gemv(Shared& shared, const PackedWeights& weights, GemmTile tile)
      : shared_(shared), weights_(weights), first_n_(tile.first_n) {}

  __device__ void prefetch_weights() {
#pragma unroll
    for (int half = 0; half < HALVES * Format::BLOCK_SCALES; ++half) {
      const int row = half * C::N + first_n_, k = k_of(min(lane(), 2 * STEPS - 1));
      scales_[half] = load_weight(reinterpret_cast<const Format::BlockScale*>(weights_.scales) +
                                  row / 128 * (C::K / 128) + k / 128);
    }
    if (threadIdx.x == 0) fetch_weights();
    // A shared launch may have more threads, which wait for the producers meanwhile.
    asm volatile("barrier.sync 1, %0;" ::"n"(THREADS) : "memory");
    // All its weights are asked for, so the next launch's can only follow them.
    launch_dependents();
    if constexpr (AHEAD > 0) {
      shared_.loaded.wait(0);
      u32 folded = 0;
#pragma unroll
      for (int step = 0; step < AHEAD; ++step) {
        dequantise(ahead_[step], step);
#pragma unroll
        for (int i = 0; i < 16 * OCTETS; ++i) folded ^= ahead_[step][i / 16][i / 4 % 4][i % 4];
      }
      // This passes at once. It keeps the assembler from putting off the work above.
      shared_.loaded.wait(folded & unknown_zero());
    }
  }

  template <bool PREFETCHED, class Prologue>
  __device__ void run(const Prologue& prologue, auto epilogue) {
    static_assert(PREFETCHED && (STAGES_X || !Prologue::IS_SHARED));
    if constexpr (!STAGES_X) {
      // An absent row is computed from the first.
      const int row = max(prologue.row(min(g(), M - 1)), 0);
      row_ = reinterpret_cast<const bf16*>(prologue.x.values) + i64(row) * C::K;
    } else if constexpr (!Prologue::IS_SHARED) {
      fetch_x(prologue);
    }
    if constexpr (AHEAD == 0) shared_.loaded.wait(0);
    if (STAGES_X) __syncthreads();
    float sums[4] = {};
    Pack<u32, 4> x[4] = {};
#pragma unroll
    for (int step = 0; step < AHEAD; ++step) add_step(sums, ahead_[step], x, step);
#pragma unroll 4
    for (int step = AHEAD; step < STEPS; ++step) {
      Fragments weights;
      dequantise(weights, step);
      add_step(sums, weights, x, step);
    }
    add_partial_sums(sums, epilogue);
  }

 private:
  __device__ static int split() { return warp() / C::N_WARPS; }
  // Where this warp's k-tile number `tile` begins.
  __device__ static int k_of(int tile) { return (tile * SPLITS + split()) * 64; }
  __device__ static int row_in_piece(int octet) {
    return warp() % C::N_WARPS * (OCTETS / HALVES) + octet / HALVES;
  }

  // Like an absent row of activations, a row beyond N is not fetched and reaches no other.
  __device__ void fetch_weights() const {
    const int present = min(C::N - first_n_, BLOCK_N);
    shared_.loaded.init();
    shared_.loaded.arrive_and_expect(HALVES * present * ROW_BYTES);
#pragma unroll 1
    for (int piece = 0; piece < PIECES; ++piece) {
      const int first = piece % 8 * PIECE_ROWS, rows = min(present - first, PIECE_ROWS);
      const u8* from = weights_.values + i64(piece / 8 * C::N + first_n_ + first) * ROW_BYTES;
      if (rows > 0) shared_.loaded.copy_weights(shared_.weights[piece], from, rows * ROW_BYTES);
    }
  }

  __device__ void fetch_x(const auto& prologue) const {
    const bf16* x = reinterpret_cast<const bf16*>(prologue.x.values);
#pragma unroll
    for (int m = 0; m < M; ++m) {
      const int row = prologue.row(m);
#pragma unroll
      for (int first = 0; first < C::K; first += 8 * THREADS) {
        const int k = first + 8 * threadIdx.x;
        if (row >= 0 && k < C::K) copy_async<16>(&shared_.x[m][k], x + i64(row) * C::K + k);
      }
    }
    commit_copies();
    wait_for_copies<0>();
  }

  __device__ void dequantise(Fragments& out, int step) const {
    constexpr int WORDS = Format::BITS / 4;  // Of eight values.
#pragma unroll
    for (int tile = 0; tile < 2; ++tile) {
      u32 multipliers[HALVES] = {};
#pragma unroll
      for (int half = 0; half < HALVES * Format::BLOCK_SCALES; ++half) {
        multipliers[half] =
            Format::multiplier(__shfl_sync(ALL_LANES, scales_[half], 2 * step + tile));
      }
      const int byte = (k_of(2 * step + tile) + 16 * t()) * Format::BITS / 8;
#pragma unroll
      for (int octet = 0; octet < OCTETS; ++octet) {
        const u8* row = shared_.weights[octet % HALVES * 8 + g()] + row_in_piece(octet) * ROW_BYTES;
        const auto codes = load_pack<Pack<u32, WORDS>, 2>(row + byte);
#pragma unroll
        for (int eight = 0; eight < 2; ++eight) {
          out[octet][2 * tile + eight] =
              Format::dequantise(codes[eight], multipliers[octet % HALVES]);
        }
      }
    }
  }

  // Lanes beyond the last row leave their `x` alone, which saves shared memory's bandwidth.
  __device__ void add_step(float (&sums)[4], const Fragments& weights, Pack<u32, 4> (&x)[4],
                           int step) const {
    if (g() < M) {
      const bf16* row = STAGES_X ? shared_.x[g()] : row_;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        x[i] = load_pack<u32, 4>(row + (k_of(2 * step + i / 2) + 16 * t() + i % 2 * 8));
    }
#pragma unroll
    for (int turn = 0; turn < 8; ++turn) {
      const int i = turn / 2, j = turn % 2 * 2;
      const auto top = weights[0][i], bottom = OCTETS > 1 ? weights[OCTETS - 1][i] : Pack<u32, 4>{};
      mma(sums, top[j], bottom[j], top[j + 1], bottom[j + 1], x[i][j], x[i][j + 1]);
    }
  }

  __device__ void add_partial_sums(const float (&sums)[4], auto epilogue) const {
#pragma unroll
    for (int i = 0; i < 2 * OCTETS; ++i) {
      const int octet = i / 2, m = 2 * t() + i % 2, n = g() * PIECE_ROWS + row_in_piece(octet);
      if (m < M) shared_.partial_sums[split()][octet % HALVES][m][n] = sums[i];
    }
    __syncthreads();
#pragma unroll
    for (int first = 0; first < M * BLOCK_N; first += THREADS) {
      const int m = (first + threadIdx.x) / BLOCK_N, n = (first + threadIdx.x) % BLOCK_N;
      if (m >= M) break;
      Pack<float, 1> totals[HALVES] = {};
#pragma unroll
      for (int half = 0; half < HALVES; ++half) {
#pragma unroll
        for (int i = 0; i < SPLITS; ++i) totals[half][0] += shared_.partial_sums[i][half][m][n];
        totals[half][0] *= Format::RESTORE;
      }
      epilogue(m, first_n_ + n, totals[0], totals[HALVES - 1]);
    }
  }

  Shared& shared_;
  const PackedWeights& weights_;
  const int first_n_;
  const bf16* row_;     // The lane's activations, unless they are staged.
  u32 scales_[HALVES];  // Lane i has those of the warp's k-tile i.
  Fragments ahead_[larger(AHEAD, 1)];
};
