// Soft-NMS, in one block for each image. Every thread owns some of the shortlisted candidates. A
// step keeps the best of all, and each thread decays its own by that one.
#pragma once

#include "cuda/selection_sort.cuh"

namespace roiserve::cuda {
namespace {
namespace soft {

constexpr Rank kNone = ~Rank(0);

// The best of the ranks that the block's threads offer. The whole block takes part.
__device__ Rank best_in_block(Rank own) {
  constexpr int kSide = 16;
  static_assert(kSide * kSide == kThreads);
  __shared__ Rank offered[kThreads], by_column[kSide];
  offered[threadIdx.x] = own;
  __syncthreads();
  if (threadIdx.x < kSide) {
    for (int at = threadIdx.x; at < kThreads; at += kSide) own = lesser(own, offered[at]);
    by_column[threadIdx.x] = own;
  }
  __syncthreads();
  for (int column = 0; column < kSide; ++column) own = lesser(own, by_column[column]);
  return own;
}

// A candidate that was kept or dropped has its rank replaced by `kNone`.
__global__ void __launch_bounds__(kThreads)
    decay_and_keep(GivenBoxes<float> source, Selection<float> selection, ScoreDecay decay,
                   Shortlists<float> lists) {
  const int64_t image = blockIdx.x, size = lists.sizes[image];
  Rank* const ranks = lists.ranks + image * lists.capacity;
  Candidate<float>* const candidates = lists.sorted + image * lists.capacity;
  Rank own_best = kNone;
  for (int64_t at = threadIdx.x; at < size; at += kThreads) {
    candidates[at] = load_candidate(source, selection, image, ranks[at]);
    own_best = lesser(own_best, ranks[at]);
  }

  int64_t count = 0;
  for (; count < selection.max_kept; ++count) {
    const Rank best = best_in_block(own_best);
    if (best == kNone) break;
    const Candidate<float> kept = load_candidate(source, selection, image, best);
    own_best = kNone;
    for (int64_t at = threadIdx.x; at < size; at += kThreads) {
      if (ranks[at] == kNone) continue;
      Candidate<float>& own = candidates[at];
      if (ranks[at] == best) {
        selection.write(image, count, own.index, own.box, own.score);
        ranks[at] = kNone;
        continue;
      }
      if (own.label == kept.label) own.score *= decay.factor(kept.box, own.box);
      ranks[at] = decay.drops(own.score) ? kNone : rank_of(own.score, own.index);
      own_best = lesser(own_best, ranks[at]);
    }
  }
  finish_results(selection, image, count);
}

}  // namespace soft
}  // namespace
}  // namespace roiserve::cuda
