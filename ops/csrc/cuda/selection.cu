// Selection in four launches, with no trip to the host:
//   shortlist    finds each image's best candidates, by radix selection
//   sort         puts them in order, and loads their boxes
//   compare      writes a bit for each pair in which the better box suppresses the other
//   sweep        walks those bits greedily, and writes the results
#include "cuda/launch.cuh"

namespace roiserve::cuda {
namespace {

using Word = unsigned long long;
constexpr int kWordBits = 64;
constexpr int kThreads = 256;
constexpr int kShortlistThreads = 1024;

template <class T>
struct Candidate {
  Box<T> box;
  int64_t label;
  int64_t index;  // -1 if the source left it out
  float score;
};

// Each array has a row an image, sized for `capacity` candidates.
template <class T>
struct Scratch {
  int64_t capacity, words;
  int* sizes;
  Rank* ranks;
  Candidate<T>* sorted;
  Word* overlaps;  // [capacity, words]; only the words from the diagonal on are written
  Word* removed;   // [words]
};

// What `shortlist` chooses from: a rank for every score.
template <class T>
struct AllRanks {
  Selection<T> selection;

  __device__ int64_t count(int64_t) const { return selection.candidates; }
  __device__ Rank rank(int64_t image, int64_t at) const {
    return rank_of(selection.score(image, at), at);
  }
  __device__ bool eligible(int64_t image, int64_t at) const {
    return selection.eligible(selection.score(image, at));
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
AllRanks<T> ranks_of(const Stream&, const Source&, const Selection<T>& selection) {
  return {selection};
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

__device__ int warp_prefix_sum(int value) {
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int before = __shfl_up_sync(kWholeWarp, value, distance);
    if (int(threadIdx.x % kWarp) >= distance) value += before;
  }
  return value;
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
__global__ void __launch_bounds__(kShortlistThreads) shortlist(Ranks ranks, Scratch<T> scratch) {
  __shared__ int size;
  const int64_t image = blockIdx.x;
  const int lane = threadIdx.x % kWarp;
  if (threadIdx.x == 0) size = 0;
  __syncthreads();
  const int64_t count = ranks.count(image);
  const Rank cut =
      count <= scratch.capacity ? ~Rank(0) : find_cut(ranks, image, int(scratch.capacity));

  for (int64_t index = threadIdx.x; index - lane < count; index += blockDim.x) {
    const Rank rank = index < count ? ranks.rank(image, index) : 0;
    const bool chosen = index < count && ranks.eligible(image, index) && rank <= cut;
    // One atomic reserves room for the whole warp.
    const unsigned choosers = __ballot_sync(kWholeWarp, chosen);
    int slot = lane == 0 ? atomicAdd(&size, __popc(choosers)) : 0;
    slot = __shfl_sync(kWholeWarp, slot, 0) + __popc(choosers & ((1u << lane) - 1));
    if (chosen) scratch.ranks[image * scratch.capacity + slot] = rank;
  }
  __syncthreads();
  if (threadIdx.x == 0) scratch.sizes[image] = size;
}

// A candidate's place is the number of better ones. That is quadratic, like `compare`, but it
// spreads over the whole device, which a sort of a few thousand keys does not.
template <class Source, class T>
__global__ void sort(const __grid_constant__ Source source, Selection<T> selection,
                     Scratch<T> scratch) {
  __shared__ Rank others[kThreads];
  const int64_t blocks_an_image = ceil_div(scratch.capacity, kThreads);
  const int64_t image = blockIdx.x / blocks_an_image;
  const int first = int(blockIdx.x % blocks_an_image) * kThreads, slot = first + threadIdx.x;
  const int size = scratch.sizes[image];
  if (first >= size) return;

  const Rank* ranks = scratch.ranks + image * scratch.capacity;
  const Rank own = slot < size ? ranks[slot] : 0;
  int place = 0;
  for (int other = threadIdx.x; other - int(threadIdx.x) < size; other += kThreads) {
    others[threadIdx.x] = other < size ? ranks[other] : ~Rank(0);
    __syncthreads();
    for (int i = 0; i < kThreads; ++i) place += others[i] < own;
    __syncthreads();
  }
  if (slot >= size) return;
  Candidate<T> candidate;
  candidate.label = label_of(source, selection, image, index_of(own));
  candidate.score = score_of(source, selection, image, index_of(own));
  candidate.index = source.load(image, index_of(own), candidate.box) ? index_of(own) : -1;
  scratch.sorted[image * scratch.capacity + place] = candidate;
}

// A block compares 64 rows, one a thread, with 64 columns.
template <class T>
__global__ void compare(Overlap<T> overlap, Scratch<T> scratch) {
  __shared__ Candidate<T> columns[kWordBits];
  const int64_t column_word = blockIdx.x % scratch.words;
  const int64_t row_word = blockIdx.x / scratch.words % scratch.words;
  const int64_t image = blockIdx.x / scratch.words / scratch.words;
  const int64_t size = scratch.sizes[image], first_column = column_word * kWordBits;
  if (column_word < row_word || first_column >= size) return;

  const Candidate<T>* sorted = scratch.sorted + image * scratch.capacity;
  const int count = int(lesser<int64_t>(kWordBits, size - first_column));
  if (int(threadIdx.x) < count) columns[threadIdx.x] = sorted[first_column + threadIdx.x];
  __syncthreads();

  const int64_t row = row_word * kWordBits + threadIdx.x;
  if (row >= size) return;
  const Candidate<T> own = sorted[row];
  Word bits = 0;
  for (int bit = column_word == row_word ? threadIdx.x + 1 : 0; bit < count; ++bit) {
    if (columns[bit].label == own.label && overlap.suppresses(own.box, columns[bit].box)) {
      bits |= Word(1) << bit;
    }
  }
  scratch.overlaps[(image * scratch.capacity + row) * scratch.words + column_word] = bits;
}

// A block an image, taking 64 candidates at a time. One thread settles those among themselves,
// and then all threads strike out what the survivors suppress further on.
template <class T>
__global__ void sweep(Selection<T> selection, Scratch<T> scratch) {
  __shared__ Word diagonal[kWordBits];
  __shared__ unsigned present[kWordBits / kWarp];
  __shared__ Word survivors;
  const int64_t image = blockIdx.x, size = scratch.sizes[image], words = ceil_div(size, kWordBits);
  const Candidate<T>* sorted = scratch.sorted + image * scratch.capacity;
  const Word* overlaps = scratch.overlaps + image * scratch.capacity * scratch.words;
  Word* removed = scratch.removed + image * scratch.words;
  for (int64_t word = threadIdx.x; word < words; word += kThreads) removed[word] = 0;

  int64_t count = 0;
  for (int64_t word = 0; word < words && count < selection.max_kept; ++word) {
    const int64_t first = word * kWordBits, own = first + threadIdx.x;
    if (threadIdx.x < kWordBits) {
      const bool exists = own < size && sorted[own].index >= 0;
      if (exists) diagonal[threadIdx.x] = overlaps[own * scratch.words + word];
      const unsigned lanes = __ballot_sync(kWholeWarp, exists);
      if (threadIdx.x % kWarp == 0) present[threadIdx.x / kWarp] = lanes;
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      Word kept = 0;
      for (Word open = (Word(present[1]) << kWarp | present[0]) & ~removed[word]; open;) {
        const int bit = __ffsll(open) - 1;
        kept |= Word(1) << bit;
        open &= ~(kept | diagonal[bit]);
      }
      survivors = kept;
    }
    __syncthreads();

    const Word kept = survivors;
    if (threadIdx.x < kWordBits && (kept >> threadIdx.x & 1)) {
      const int64_t row = count + __popcll(kept & ((Word(1) << threadIdx.x) - 1));
      const Candidate<T>& survivor = sorted[own];
      if (row < selection.max_kept) {
        selection.write(image, row, survivor.index, survivor.box, survivor.score);
      }
    }
    count += __popcll(kept);
    for (int64_t later = word + 1 + threadIdx.x; later < words; later += kThreads) {
      Word struck = removed[later];
#pragma unroll 16  // so that the loads overlap
      for (int bit = 0; bit < kWordBits; ++bit) {
        if (kept >> bit & 1) struck |= overlaps[(first + bit) * scratch.words + later];
      }
      removed[later] = struck;
    }
  }

  if (threadIdx.x == 0) selection.counts[image] = lesser(count, selection.max_kept);
  for (int64_t row = count + threadIdx.x; row < selection.max_kept; row += kThreads) {
    selection.write(image, row, -1, {}, 0);
  }
}

}  // namespace

template <class Source>
void select(const Stream& stream, const Source& source,
            const Selection<typename Source::Scalar>& selection) {
  using T = typename Source::Scalar;
  const int64_t images = selection.images, capacity = selection.max_considered;
  const int64_t words = ceil_div(capacity, kWordBits);
  const Scratch<T> scratch{capacity,
                           words,
                           stream.scratch<int>(images),
                           stream.scratch<Rank>(images * capacity),
                           stream.scratch<Candidate<T>>(images * capacity),
                           stream.scratch<Word>(images * capacity * words),
                           stream.scratch<Word>(images * words)};
  auto ranks = ranks_of(stream, source, selection);
  launch(shortlist<decltype(ranks), T>, stream, images, kShortlistThreads, ranks, scratch);
  launch(sort<Source, T>, stream, images * ceil_div(capacity, kThreads), kThreads, source,
         selection, scratch);
  launch(compare<T>, stream, images * words * words, kWordBits, selection.overlap, scratch);
  launch(sweep<T>, stream, images, kThreads, selection, scratch);
}

template void select(const Stream&, const GivenBoxes<float>&, const Selection<float>&);
template void select(const Stream&, const GivenBoxes<double>&, const Selection<double>&);
template void select(const Stream&, const MovedAnchors&, const Selection<float>&);
template void select(const Stream&, const GridBoxes&, const Selection<float>&);

}  // namespace roiserve::cuda
