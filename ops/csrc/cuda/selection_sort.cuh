// The first two launches of both selections that use a bit matrix:
//   shortlist    finds each image's best candidates, by radix selection
//   sort         puts them in order, and loads their boxes
#pragma once

#include "cuda/selection_common.cuh"

namespace roiserve::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kShortlistThreads = 1024;

// Each array has a row for each image, sized for `capacity` candidates.
template <class T>
struct Shortlists {
  int64_t capacity;
  int* sizes;
  Rank* ranks;
  Candidate<T>* sorted;
};

// What `shortlist` chooses from: a rank for every score.
template <class Source, class T>
struct AllRanks {
  Source source;
  Selection<T> selection;

  __device__ int64_t count(int64_t image) const {
    return scores_of(source, selection, image).count;
  }
  __device__ Rank rank(int64_t image, int64_t at) const {
    return rank_of(score_of(source, selection, image, at), at);
  }
  __device__ bool eligible(int64_t image, int64_t at) const {
    return selection.eligible(score_of(source, selection, image, at));
  }
};

// Or only the eligible ones, in any order, where those are few among very many.
struct ListedRanks {
  Rank* ranks;  // [images, capacity]
  int* counts;
  int64_t capacity;

  __device__ int64_t count(int64_t image) const { return counts[image]; }
  __device__ Rank rank(int64_t image, int64_t at) const { return ranks[image * capacity + at]; }
  __device__ bool eligible(int64_t, int64_t) const { return true; }
};

// A thread a prior.
__global__ void list_eligible(const __grid_constant__ GridBoxes source, Selection<float> selection,
                              ListedRanks list) {
  int64_t image = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  const int64_t number = take(image, source.priors);
  if (image >= selection.images) return;
  const GridBoxes::Prior prior = source.prior(image, number);
  const float objectness = sigmoid(prior[GridBoxes::kObjectness]);
  if (!(objectness >= selection.min_score)) return;
  for (int label = 0; label < source.classes; ++label) {
    source.if_eligible(image, prior, objectness, label, selection.min_score, [&](Rank rank) {
      list.ranks[image * list.capacity + atomicAdd(list.counts + image, 1)] = rank;
    });
  }
}

template <class Source, class T>
AllRanks<Source, T> ranks_of(const Stream&, const Source& source, const Selection<T>& selection) {
  return {source, selection};
}

ListedRanks ranks_of(const Stream& stream, const GridBoxes& source,
                     const Selection<float>& selection) {
  const ListedRanks list{stream.scratch<Rank>(selection.images * source.candidates),
                         stream.scratch<int>(selection.images), source.candidates};
  fill_with_zeros(stream, list.counts, selection.images);
  launch(list_eligible, stream, ceil_div(selection.images * source.priors, kThreads), kThreads,
         source, selection, list);
  return list;
}

// The greatest rank that makes the cut, found a byte at a time. The whole block takes part.
template <class Ranks>
__device__ Rank find_cut(const Ranks& ranks, int64_t image, int wanted) {
  constexpr int kDigits = 256, kDigitsALane = kDigits / kWarp;
  __shared__ int histogram[kDigits];
  __shared__ int chosen_digit, wanted_in_digit;

  Rank prefix = 0;
  for (int shift = 56;; shift -= 8) {
    if (threadIdx.x < kDigits) histogram[threadIdx.x] = 0;
    __syncthreads();
    for (int64_t index = threadIdx.x; index < ranks.count(image); index += blockDim.x) {
      const Rank leading = ranks.rank(image, index) >> shift;
      if (leading >> 8 == prefix) atomicAdd(&histogram[leading & 255], 1);
    }
    __syncthreads();
    if (threadIdx.x < kWarp) {
      const int first = threadIdx.x * kDigitsALane;
      int in_lane = 0;
      for (int digit = first; digit < first + kDigitsALane; ++digit) in_lane += histogram[digit];
      int before = warp_prefix_sum(in_lane) - in_lane;
      for (int digit = first; digit < first + kDigitsALane; before += histogram[digit++]) {
        if (before < wanted && wanted <= before + histogram[digit]) {
          chosen_digit = digit;
          wanted_in_digit = wanted - before;
        }
      }
    }
    __syncthreads();
    prefix = prefix << 8 | Rank(chosen_digit);
    wanted = wanted_in_digit;
    // Ranks are unique, so this holds at the last byte if not before.
    if (wanted == histogram[chosen_digit]) return prefix << shift | ((Rank(1) << shift) - 1);
    __syncthreads();
  }
}

// A block an image.
template <class Ranks, class T>
__global__ void __launch_bounds__(kShortlistThreads)
    shortlist(const __grid_constant__ Ranks ranks, Shortlists<T> lists) {
  __shared__ int size;
  const int64_t image = blockIdx.x;
  const int lane = threadIdx.x % kWarp;
  if (threadIdx.x == 0) size = 0;
  __syncthreads();
  const int64_t count = ranks.count(image);
  const Rank cut = count <= lists.capacity ? ~Rank(0) : find_cut(ranks, image, int(lists.capacity));

  for (int64_t index = threadIdx.x; index - lane < count; index += blockDim.x) {
    const Rank rank = index < count ? ranks.rank(image, index) : 0;
    const bool chosen = index < count && ranks.eligible(image, index) && rank <= cut;
    // One atomic reserves room for the whole warp.
    const unsigned choosers = __ballot_sync(kWholeWarp, chosen);
    int slot = lane == 0 ? atomicAdd(&size, __popc(choosers)) : 0;
    slot = __shfl_sync(kWholeWarp, slot, 0) + __popc(choosers & ((1u << lane) - 1));
    if (chosen) lists.ranks[image * lists.capacity + slot] = rank;
  }
  __syncthreads();
  if (threadIdx.x == 0) lists.sizes[image] = size;
}

// A candidate's place is the number of better ones. That is quadratic, like `compare`, but it
// spreads over the whole device, which a sort of a few thousand keys does not.
template <class Source, class T>
__global__ void sort(const __grid_constant__ Source source, Selection<T> selection,
                     Shortlists<T> lists) {
  __shared__ Rank others[kThreads];
  const int64_t blocks_an_image = ceil_div(lists.capacity, kThreads);
  const int64_t image = blockIdx.x / blocks_an_image;
  const int first = int(blockIdx.x % blocks_an_image) * kThreads, slot = first + threadIdx.x;
  const int size = lists.sizes[image];
  if (first >= size) return;

  const Rank* ranks = lists.ranks + image * lists.capacity;
  const Rank own = slot < size ? ranks[slot] : 0;
  int place = 0;
  for (int other = threadIdx.x; other - int(threadIdx.x) < size; other += kThreads) {
    others[threadIdx.x] = other < size ? ranks[other] : ~Rank(0);
    __syncthreads();
    for (int i = 0; i < kThreads; ++i) place += others[i] < own;
    __syncthreads();
  }
  if (slot >= size) return;
  lists.sorted[image * lists.capacity + place] = load_candidate(source, selection, image, own);
}

// Fills in the sizes and the ranks, in no order.
template <class Source, class T>
Shortlists<T> shortlist_candidates(const Stream& stream, const Source& source,
                                   const Selection<T>& selection) {
  const int64_t images = selection.images, capacity = selection.max_considered;
  const Shortlists<T> lists{capacity, stream.scratch<int>(images),
                            stream.scratch<Rank>(images * capacity),
                            stream.scratch<Candidate<T>>(images * capacity)};
  auto ranks = ranks_of(stream, source, selection);
  launch(shortlist<decltype(ranks), T>, stream, images, kShortlistThreads, ranks, lists);
  return lists;
}

template <class Source, class T>
Shortlists<T> sort_candidates(const Stream& stream, const Source& source,
                              const Selection<T>& selection) {
  const Shortlists<T> lists = shortlist_candidates(stream, source, selection);
  launch(sort<Source, T>, stream, selection.images * ceil_div(lists.capacity, kThreads), kThreads,
         source, selection, lists);
  return lists;
}

}  // namespace
}  // namespace roiserve::cuda
