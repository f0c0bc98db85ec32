// Adds a small message over all ranks, in one launch on each. With no values, the ranks only meet.
//
//   terms, extra  as for add_terms; their sum, rounded to bf16, is this rank's message
//   out           bf16 [rows, width]     written in full: the messages' sum, in rank order
//   mailboxes     one for each rank:     u32 [MAX_RANKS, MEETING_BLOCKS], the latest arrivals;
//                                        then [2, RANKS, message_bytes]
//   epochs        u32 [MEETING_BLOCKS]   counts launches, so that a replayed graph can too
//   halt          u32, on the host       once it is not zero, no rank waits for another
//
// A block writes its part of the message into every mailbox, says so there, and waits for the same
// block of each rank. If one takes over `patience` nanoseconds, `halt` becomes 1 + that rank, and
// `out` means nothing.
//
// Launches take the two halves of a mailbox in turn. A rank that writes a half again has seen every
// other begin the launch between, and so end the one that read it.

#include "terms.cuh"

static_assert(sizeof(u32) * MAX_RANKS * MEETING_BLOCKS <= MAILBOX_HEADER);

__device__ inline u32* arrival(const AllReduceParams& p, int owner, int sender) {
  return reinterpret_cast<u32*>(p.mailboxes[owner]) + sender * MEETING_BLOCKS + blockIdx.x;
}

__device__ inline void wait_for_rank(const AllReduceParams& p, int sender, u32 epoch) {
  const u64 began = nanoseconds();
  // The difference stays right when the count wraps.
  for (u32 looks = 1; int(load_acquire(arrival(p, p.rank, sender)) - epoch) < 0; ++looks) {
    if (looks % 256 != 0) continue;  // `halt` is across the bus.
    if (load_acquire(p.halt) != 0) return;
    if (nanoseconds() - began > p.patience) return store_release(p.halt, 1 + sender);
  }
}

KERNEL(all_reduce, AllReduceParams) {
  wait_for_producers();
  const u32 epoch = p.epochs[blockIdx.x] + 1;
  const auto message = [&](int owner, int sender) {
    const i64 offset = MAILBOX_HEADER + i64(epoch % 2 * RANKS + sender) * p.message_bytes;
    return reinterpret_cast<bf16*>(p.mailboxes[owner] + offset);
  };
  const int first = (blockIdx.x * THREADS + threadIdx.x) * 8, step = MEETING_BLOCKS * THREADS * 8;

  for (int at = first; at < p.sum.values; at += step) {
    const auto own = sum_at(p.sum, at);
    // Each rank begins with its neighbour, so that no card's link has all of them at once.
#pragma unroll
    for (int i = 1; i <= RANKS; ++i) store(message((p.rank + i) % RANKS, p.rank) + at, own);
  }
  __syncthreads();  // An arrival vouches for the stores of the whole block.
  if (threadIdx.x < RANKS) store_release(arrival(p, threadIdx.x, p.rank), epoch);
  __syncwarp();  // A lane that spins must not hold up another's arrival.
  if (threadIdx.x < RANKS) wait_for_rank(p, threadIdx.x, epoch);
  if (threadIdx.x == 0) p.epochs[blockIdx.x] = epoch;
  __syncthreads();

  for (int at = first; at < p.sum.values; at += step) {
    Pack<float, 8> sum = {};
#pragma unroll
    for (int sender = 0; sender < RANKS; ++sender) add_eight(sum, message(p.rank, sender) + at);
    store(p.out + at, sum);
  }
}
