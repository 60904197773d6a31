// Greedy suppression. A candidate meets only the boxes already kept for its label, a vector at a
// time, and the work stops once enough are kept.
#include <algorithm>
#include <bit>
#include <memory_resource>
#include <queue>
#include <span>
#include <unordered_map>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/simd.h"

namespace roiserve::cpu {
namespace {

constexpr size_t kChunk = 256;  // fewer candidates are not worth waking a thread for

template <class T>
struct Candidate {
  Box<T> box;
  int64_t index;
  bool kept;
};

template <class T>
class KeptBoxes {
 public:
  int64_t size() const { return size_; }

  void clear() { blocks_.clear(), size_ = 0; }

  void add(const Box<T>& box) {
    const int lane = size_++ % kBlock;
    if (lane == 0) {
      Block& block = blocks_.emplace_back();
      std::fill_n(block.x1, kBlock, T(NAN));  // unused lanes overlap nothing
    }
    Block& block = blocks_.back();
    block.x1[lane] = box.x1, block.y1[lane] = box.y1;
    block.x2[lane] = box.x2, block.y2[lane] = box.y2;
  }

  // Whether any box from number `first` on suppresses this one.
  bool suppress(const Box<T> box, const Overlap<T> overlap, int64_t first) const {
    for (size_t at = first / kBlock; at < blocks_.size(); ++at) {
      const Block& block = blocks_[at];
      int overlaps = 0;
      // Not `omp simd`, under which GCC keeps each lane's box in memory and does not vectorise.
      for (int lane = 0; lane < kBlock; ++lane) {
        overlaps |= overlap.suppresses(block.box(lane), box);
      }
      if (overlaps) return true;
    }
    return false;
  }

 private:
  static constexpr int kBlock = 32;
  struct alignas(64) Block {
    T x1[kBlock], y1[kBlock], x2[kBlock], y2[kBlock];

    Box<T> box(int lane) const { return {x1[lane], y1[lane], x2[lane], y2[lane]}; }
  };

  std::vector<Block> blocks_;
  int64_t size_ = 0;
};

// Marks which of one label's candidates, given best first, are kept. Each chunk meets the boxes
// kept before it in parallel, which leaves only the pairs inside the chunk for one thread.
template <class T>
void suppress(const Threads& threads, std::span<Candidate<T>*> waiting, Overlap<T> overlap,
              int64_t max_kept, KeptBoxes<T>& kept) {
  kept.clear();
  while (!waiting.empty() && kept.size() < max_kept) {
    const auto chunk = waiting.first(std::min(kChunk, waiting.size()));
    waiting = waiting.subspan(chunk.size());
    const int64_t earlier = kept.size();
    bool suppressed[kChunk] = {};
    threads.for_ranges(earlier ? chunk.size() : 0, [&](int64_t begin, int64_t end) {
      with_simd([&](auto) {
        for (int64_t i = begin; i < end; ++i) {
          suppressed[i] = kept.suppress(chunk[i]->box, overlap, 0);
        }
      });
    });
    with_simd([&](auto) {
      for (size_t i = 0; i < chunk.size() && kept.size() < max_kept; ++i) {
        if (suppressed[i] || kept.suppress(chunk[i]->box, overlap, earlier)) continue;
        kept.add(chunk[i]->box);
        chunk[i]->kept = true;
      }
    });
  }
}

// A radix sort on the score's half of each rank, which is enough if the indices are in order.
void sort_ranks(std::vector<Rank>& ranks) {
  if (!std::ranges::is_sorted(ranks, {}, index_of)) return std::sort(ranks.begin(), ranks.end());
  std::vector<Rank> sorted(ranks.size());
  for (int shift = 32; shift < 64; shift += 8) {
    size_t starts[257] = {};
    for (const Rank rank : ranks) ++starts[(rank >> shift & 255) + 1];
    for (int digit = 1; digit < 256; ++digit) starts[digit] += starts[digit - 1];
    for (const Rank rank : ranks) sorted[starts[rank >> shift & 255]++] = rank;
    ranks.swap(sorted);
  }
}

// Spares the sort most of the ranks that cannot be among the best `count`.
void drop_hopeless(std::vector<Rank>& ranks, size_t count) {
  constexpr int kShift = 64 - 12;
  if (ranks.size() <= count) return;
  std::vector<uint32_t> histogram(size_t(1) << (64 - kShift));
  for (const Rank rank : ranks) ++histogram[rank >> kShift];
  Rank buckets = 0;
  for (size_t covered = 0; covered < count;) covered += histogram[buckets++];
  size_t size = 0;
  for (const Rank rank : ranks) {
    ranks[size] = rank;
    size += rank >> kShift < buckets;
  }
  ranks.resize(size);
}

template <class Source, class T>
std::vector<Rank> eligible_ranks(const Source& source, const Selection<T>& selection,
                                 int64_t image) {
  const Scores scores = scores_of(source, selection, image);
  std::vector<Rank> ranks(scores.count);
  size_t size = 0;
  for (int64_t index = 0; index < scores.count; ++index) {
    const float score = scores.values[index];
    ranks[size] = rank_of(score, index);
    size += selection.eligible(score);
  }
  ranks.resize(size);
  return ranks;
}

// Few values pass either test, so a run of them is tested at once, without branches.
template <class Visit>
void for_at_least(const float* values, int64_t step, int count, float least, Visit visit) {
  for (int first = 0; first < count; first += 32) {
    const int run = std::min(32, count - first);
    uint32_t passing = 0;
    for (int at = 0; at < run; ++at)
      passing |= uint32_t(values[(first + at) * step] >= least) << at;
    for (; passing; passing &= passing - 1) visit(first + std::countr_zero(passing));
  }
}

std::vector<Rank> eligible_ranks(const GridBoxes& source, const Selection<float>& selection,
                                 int64_t image) {
  std::vector<Rank> ranks;
  const float min_score = selection.min_score;
  const auto add_classes = [&](const GridBoxes::Prior& prior) {
    const float objectness = sigmoid(prior[GridBoxes::kObjectness]);
    for_at_least(&prior[GridBoxes::kFirstClass], prior.grid.channel_step, source.classes,
                 least_logit(min_score / objectness), [&](int label) {
                   source.if_eligible(image, prior, objectness, label, min_score,
                                      [&](Rank rank) { ranks.push_back(rank); });
                 });
  };
  with_simd([&](auto) {
    for (const GridBoxes::Grid& grid : std::span(source.grids, source.grid_count)) {
      for (int anchor = 0; anchor < grid.anchors; ++anchor) {
        for_at_least(&source.prior(image, grid, 0, anchor)[GridBoxes::kObjectness], grid.cell_step,
                     grid.rows * grid.columns, least_logit(min_score),
                     [&](int cell) { add_classes(source.prior(image, grid, cell, anchor)); });
      }
    }
  });
  return ranks;
}

template <class Source, class T>
std::vector<Rank> best_first(const Source& source, const Selection<T>& selection, int64_t image) {
  std::vector<Rank> ranks = eligible_ranks(source, selection, image);
  drop_hopeless(ranks, selection.max_considered);
  sort_ranks(ranks);
  ranks.resize(std::min<size_t>(ranks.size(), selection.max_considered));
  return ranks;
}

// Writes an image's count, and the padding after its rows.
template <class T>
void finish_results(const Selection<T>& selection, int64_t image, int64_t count) {
  selection.counts[image] = count;
  while (count < selection.max_kept) selection.write(image, count++, -1, {}, 0);
}

template <class Source, class T>
void select_in_image(const Threads& threads, const Source& source, const Selection<T>& selection,
                     int64_t image) {
  const std::vector<Rank> ranks = best_first(source, selection, image);
  std::vector<Candidate<T>> candidates(ranks.size());
  std::pmr::monotonic_buffer_resource arena;  // most labels have a candidate or two
  std::pmr::vector<std::pmr::vector<Candidate<T>*>> by_label(&arena);
  std::pmr::unordered_map<int64_t, size_t> slots(&arena);
  for (size_t i = 0; i < ranks.size(); ++i) {
    Candidate<T>& candidate = candidates[i];
    candidate.index = index_of(ranks[i]);
    if (!source.load(image, candidate.index, candidate.box)) continue;
    const auto [slot, is_new] =
        slots.try_emplace(label_of(source, selection, image, candidate.index), slots.size());
    if (is_new) by_label.emplace_back();
    by_label[slot->second].push_back(&candidate);
  }
  const auto suppress_labels = [&](int64_t begin, int64_t end) {
    KeptBoxes<T> kept;
    for (int64_t slot = begin; slot < end; ++slot)
      suppress<T>(threads, by_label[slot], selection.overlap, selection.max_kept, kept);
  };
  ranks.size() <= kChunk ? suppress_labels(0, by_label.size())
                         : threads.for_ranges(by_label.size(), suppress_labels);

  int64_t row = 0;
  for (const Candidate<T>& candidate : candidates) {
    if (candidate.kept && row < selection.max_kept) {
      selection.write(image, row++, candidate.index, candidate.box,
                      score_of(source, selection, image, candidate.index));
    }
  }
  finish_results(selection, image, row);
}

// Scores only fall, so a candidate need not meet the kept boxes until it is the best that waits.
// If it is still the best once it has met them, it is kept.
void soft_select_in_image(const GivenBoxes<float>& source, const Selection<float>& selection,
                          const ScoreDecay& decay, int64_t image) {
  struct Waiting {
    Rank rank;
    float score;
    int met;  // how many of the kept boxes have decayed it

    bool operator<(const Waiting& other) const { return rank > other.rank; }
  };
  std::vector<Waiting> candidates;
  for (const Rank rank : best_first(source, selection, image)) {
    candidates.push_back({rank, score_of(source, selection, image, index_of(rank)), 0});
  }
  std::priority_queue waiting(std::less<Waiting>{}, std::move(candidates));
  std::vector<std::pair<int64_t, Box<float>>> kept;  // with their labels

  while (!waiting.empty() && std::ssize(kept) < selection.max_kept) {
    auto [rank, score, met] = waiting.top();
    waiting.pop();
    const int64_t index = index_of(rank), label = label_of(source, selection, image, index);
    Box<float> box;
    source.load(image, index, box);
    for (; met < std::ssize(kept); ++met) {
      if (kept[met].first == label) score *= decay.factor(kept[met].second, box);
    }
    if (!kept.empty() && decay.drops(score)) continue;
    if (rank_of(score, index) != rank) {
      waiting.push({rank_of(score, index), score, met});
    } else {
      selection.write(image, kept.size(), index, box, score);
      kept.emplace_back(label, box);
    }
  }
  finish_results(selection, image, kept.size());
}

}  // namespace

template <class Source>
void select(const Threads& threads, const Source& source,
            const Selection<typename Source::Scalar>& selection) {
  threads.for_each(selection.images,
                   [&](int64_t image) { select_in_image(threads, source, selection, image); });
}

void soft_select(const Threads& threads, const GivenBoxes<float>& source,
                 const Selection<float>& selection, const ScoreDecay& decay) {
  threads.for_each(selection.images,
                   [&](int64_t image) { soft_select_in_image(source, selection, decay, image); });
}

template void select(const Threads&, const GivenBoxes<float>&, const Selection<float>&);
template void select(const Threads&, const GivenBoxes<double>&, const Selection<double>&);
template void select(const Threads&, const MovedAnchors&, const Selection<float>&);
template void select(const Threads&, const PyramidAnchors&, const Selection<float>&);
template void select(const Threads&, const GridBoxes&, const Selection<float>&);

}  // namespace roiserve::cpu
