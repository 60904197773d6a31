// Selection takes each image's best candidates by score, and greedily drops those that overlap a
// better one. NMS, the proposal step and YOLO's last step differ only in where the boxes come from.
#pragma once

#include "geometry/boxes.h"

namespace roiserve {

// One integer that sorts candidates best first: by falling score, then by rising index.
using Rank = uint64_t;

ROISERVE_ANYWHERE float nan_as_lowest(float score) { return score == score ? score : -INFINITY; }

ROISERVE_ANYWHERE Rank rank_of(float score, int64_t index) {
  score = nan_as_lowest(score) + 0.f;  // the sum makes -0 tie with 0
  uint32_t bits;
  memcpy(&bits, &score, sizeof bits);
  const uint32_t falling = bits >> 31 ? bits : ~bits & 0x7fffffffu;
  return Rank(falling) << 32 | Rank(index);
}

ROISERVE_ANYWHERE int64_t index_of(Rank rank) { return int64_t(rank & 0xffffffffu); }

// A source gives `load(image, index, box)`, which is false for a candidate to leave out.
template <class T>
struct GivenBoxes {
  using Scalar = T;
  const Box<T>* boxes;  // [images, candidates]
  int64_t candidates;

  ROISERVE_ANYWHERE bool load(int64_t image, int64_t index, Box<T>& box) const {
    box = boxes[image * candidates + index];
    return true;
  }
};

// Decodes on demand, so only the candidates that make the cut by score cost anything.
struct MovedAnchors {
  using Scalar = float;
  const Box<float>* anchors;  // [candidates]
  const Delta* deltas;        // [images, candidates]
  const float* image_sizes;   // [images, 2]: height, width
  int64_t candidates;
  float min_size;

  ROISERVE_ANYWHERE bool load(int64_t image, int64_t index, Box<float>& box) const {
    box = clipped(moved(anchors[index], deltas[image * candidates + index]), image_sizes[2 * image],
                  image_sizes[2 * image + 1]);
    return box.width() >= min_size && box.height() >= min_size;
  }
};

constexpr int kMaxProposalLevels = 8;

// The anchors of a feature pyramid, whose levels do not compete. To the selection, each level of
// each image is an image of its own, numbered image * level_count + level.
struct PyramidAnchors {
  using Scalar = float;
  struct Level {
    MovedAnchors anchors;
    const float* scores;  // [images, anchors.candidates]
  };

  Level levels[kMaxProposalLevels] = {};
  int level_count = 0;
  int64_t candidates = 0;  // of the largest level

  void add_level(const MovedAnchors& anchors, const float* scores) {
    levels[level_count++] = {anchors, scores};
    candidates = greater(candidates, anchors.candidates);
  }

  ROISERVE_ANYWHERE const Level& level_of(int64_t row) const {
    return levels[int(row) % level_count];
  }
  ROISERVE_ANYWHERE int64_t image_of(int64_t row) const { return int(row) / level_count; }

  ROISERVE_ANYWHERE bool load(int64_t row, int64_t index, Box<float>& box) const {
    return level_of(row).anchors.load(image_of(row), index, box);
  }
};

template <class T>
struct Selection {
  int64_t images, candidates;
  const float* scores;    // [images, candidates]
  const int64_t* labels;  // the same, or null; only boxes of one label suppress each other
  float min_score;
  int64_t max_considered;  // at most `candidates`
  int64_t max_kept;
  Overlap<T> overlap;

  // Results, best first. Rows past an image's count hold index -1 and zeros.
  int64_t* kept_indices;  // [images, max_kept]
  Box<T>* kept_boxes;     // [images, max_kept]
  float* kept_scores;     // [images, max_kept]
  int64_t* counts;        // [images]

  ROISERVE_ANYWHERE bool eligible(float score) const { return nan_as_lowest(score) >= min_score; }
  ROISERVE_ANYWHERE void write(int64_t image, int64_t row, int64_t index, const Box<T>& box,
                               float score) const {
    const int64_t at = image * max_kept + row;
    kept_indices[at] = index;
    kept_boxes[at] = box;
    kept_scores[at] = score;
  }
};

// Soft-NMS (Bodla et al., 2017), by mmcv's rules: a kept box lowers the scores of those that it
// overlaps. It takes the place of a selection's `overlap`.
struct ScoreDecay {
  float iou_threshold;  // the linear rule applies from this overlap on
  float sigma;          // above 0 for the Gaussian rule, which applies to any overlap
  float min_score;      // at least 0, so that no score that counts can rise

  ROISERVE_ANYWHERE float factor(const Box<float>& kept, const Box<float>& worse) const {
    const float shared = shared_area(kept, worse);
    const float iou = shared / (kept.area() + worse.area() - shared);
    if (!(iou > 0)) return 1;
    if (sigma > 0) return std::exp(-(iou * iou) / sigma);
    return iou >= iou_threshold ? 1 - iou : 1;
  }

  // This is asked after each step, so an image's best candidate is kept whatever its score.
  ROISERVE_ANYWHERE bool drops(float score) const { return !(score >= min_score); }
};

// The scores of one image's candidates.
struct Scores {
  const float* values;
  int64_t count;
};

template <class Source, class T>
ROISERVE_ANYWHERE Scores scores_of(const Source&, const Selection<T>& selection, int64_t image) {
  return {selection.scores + image * selection.candidates, selection.candidates};
}

ROISERVE_ANYWHERE Scores scores_of(const PyramidAnchors& source, const Selection<float>&,
                                   int64_t row) {
  const PyramidAnchors::Level& level = source.level_of(row);
  const int64_t count = level.anchors.candidates;
  return {level.scores + source.image_of(row) * count, count};
}

// A source that works out scores and labels of its own overloads these two.
template <class Source, class T>
ROISERVE_ANYWHERE float score_of(const Source& source, const Selection<T>& selection, int64_t image,
                                 int64_t index) {
  return scores_of(source, selection, image).values[index];
}

template <class Source, class T>
ROISERVE_ANYWHERE int64_t label_of(const Source&, const Selection<T>& selection, int64_t image,
                                   int64_t index) {
  return selection.labels ? selection.labels[image * selection.candidates + index] : 0;
}

}  // namespace roiserve
