// Pools the group of tokens that a row completes, if any, into compressed KV in the row's page.
//
//   new_rows  f32    [count, 2, SPAN]         read: the step's values, then its scores
//   state     f32    [slots, STATE_ROWS, 2, SPAN]  read for positions before the row's run
//   bias      f32    [RATIO, SPAN]            read; added to the scores
//   cos_sin   f32    [count, ROPE_DIM]        read; for the group's first position
//   pages     Format [pages, PAGE_ROWS]       written at each completed group
//   pooled    f32    [count / shard_rows, ceil(shard_rows / RATIO), WIDTH]   read if POOLED
//
// If POOLED, `pool_groups` has been through each `shard_rows` rows, and `new_rows` are read only
// for the groups that it has left.

#include "common/rows.cuh"
#include "kv_cache/formats.cuh"
#include "kv_cache/pooling.cuh"
#include "kv_cache/wanted_rows.cuh"

using Format = Config::Format;
constexpr int RATIO = Config::RATIO, PAGE_ROWS = PAGE_TOKENS / RATIO;
using Group = GroupPooling<Format::WIDTH, RATIO>;

__device__ inline Quad pooled_group(const CompressParams& p, u32 index, const Row& row) {
  if constexpr (Config::POOLED) {
    const int shard = index / p.shard_rows, within = index % p.shard_rows;
    const i64 group = shard * ceil_div(p.shard_rows, RATIO) + within / RATIO;
    if (min(row.before, within) >= Group::SLOTS - 1)
      return load<4>(p.pooled + group * Format::WIDTH + 4 * threadIdx.x);
  }
  const float* state = reinterpret_cast<const float*>(p.state + row.slot * p.state_stride);
  return Group::pool(row.position, p.bias, [&](int back) {
    const u8* new_row = p.new_rows + (i64(index) - back) * p.new_stride;
    const float* kept = state + u32(row.position - back) % Config::STATE_ROWS * 2 * Group::SPAN;
    return back <= row.before ? reinterpret_cast<const float*>(new_row) : kept;
  });
}

// Without a bound, the compiler saves registers by waiting for a round's loads a few at a time.
KERNEL(compress, CompressParams, RATIO > 4 ? 2 : 0) {
  wait_for_producers();
  const auto ends_group = [&](u32 index) {
    const Row row = load_row(p.rows, index, p.bounds);
    return Group::ends_group(row) && u32(row.page) < p.page_count;
  };
  for_each_wanted_row<Config::SEVERAL>(blockIdx.x, gridDim.x, p.count, ends_group, [&](u32 index) {
    const Row row = load_row(p.rows, index, p.bounds);
    u8* page = p.pages + row.page * p.page_stride;
    finish_row<Format>(pooled_group(p, index, row), p.norm, p.eps,
                       p.cos_sin + i64(index) * ROPE_DIM,
                       row_in<Format, PAGE_ROWS>(page, row.position / RATIO % PAGE_ROWS));
  });
}
