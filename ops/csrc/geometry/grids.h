// YOLO's grids (Redmon and Farhadi, 2018, section 2.1), as a source of boxes for selection.
//
// A prior is one anchor in one cell, and they are numbered by grid, row, column and anchor. A
// candidate is a prior with a class, and its index is prior * classes + class.
#pragma once

#include "geometry/selection.h"

namespace roiserve {

constexpr int kMaxGrids = 8;

ROISERVE_ANYWHERE float sigmoid(float logit) { return 1.f / (1.f + std::exp(-logit)); }

// A bound that spares most `sigmoid`s: no lower logit reaches this probability.
ROISERVE_ANYWHERE float least_logit(float probability) {
  if (!(probability > 1e-30f)) return -INFINITY;
  const float lower = lesser(probability, 1.f) * 0.999f;
  return std::log(lower / (1.f - lower));
}

struct GridBoxes {
  using Scalar = float;
  enum Field { kX, kY, kLogWidth, kLogHeight, kObjectness, kFirstClass };

  struct Grid {
    const float* logits;
    int rows, columns, anchors, first_anchor;
    int64_t first_prior, image_step, channel_step, cell_step;
    float centre_scale;
  };

  struct Prior {
    const Grid& grid;
    const float* logits;
    int cell, anchor;

    ROISERVE_ANYWHERE const float& operator[](int field) const {
      return logits[field * grid.channel_step];
    }
    ROISERVE_ANYWHERE int64_t number() const {
      return grid.first_prior + int64_t(cell) * grid.anchors + anchor;
    }
  };

  const float* anchor_sizes;  // [anchors, 2]: width, height
  const int64_t* wanted;      // [images or 1, classes], or null
  bool wanted_by_image;
  int classes;
  int canvas_height, canvas_width;
  Grid grids[kMaxGrids] = {};
  int grid_count = 0, anchor_count = 0;
  int64_t priors = 0, candidates = 0;

  void add_grid(const float* logits, int64_t channels, int rows, int columns, bool channels_last,
                float centre_scale) {
    const int64_t cells = int64_t(rows) * columns;
    const int anchors = int(channels / (kFirstClass + classes));
    grids[grid_count++] = {.logits = logits,
                           .rows = rows,
                           .columns = columns,
                           .anchors = anchors,
                           .first_anchor = anchor_count,
                           .first_prior = priors,
                           .image_step = channels * cells,
                           .channel_step = channels_last ? 1 : cells,
                           .cell_step = channels_last ? channels : 1,
                           .centre_scale = centre_scale};
    anchor_count += anchors;
    priors += cells * anchors;
    candidates = priors * classes;
  }

  ROISERVE_ANYWHERE Prior prior(int64_t image, const Grid& grid, int cell, int anchor) const {
    const int64_t channel = int64_t(anchor) * (kFirstClass + classes);
    const int64_t at =
        image * grid.image_step + channel * grid.channel_step + cell * grid.cell_step;
    return {grid, grid.logits + at, cell, anchor};
  }

  ROISERVE_ANYWHERE Prior prior(int64_t image, int64_t number) const {
    int at = grid_count - 1;
    while (number < grids[at].first_prior) --at;
    const int inside = int(number - grids[at].first_prior), anchors = grids[at].anchors;
    return prior(image, grids[at], inside / anchors, inside % anchors);
  }

  // Calls `visit` with the candidate's rank, if it is wanted and reaches `min_score`.
  template <class Visit>
  ROISERVE_ANYWHERE void if_eligible(int64_t image, const Prior& prior, float objectness, int label,
                                     float min_score, Visit visit) const {
    if (wanted && !wanted[(wanted_by_image ? image : 0) * classes + label]) return;
    const float score = objectness * sigmoid(prior[kFirstClass + label]);
    if (score >= min_score) visit(rank_of(score, prior.number() * classes + label));
  }

  ROISERVE_ANYWHERE bool load(int64_t image, int64_t index, Box<float>& box) const {
    const Prior at = prior(image, index / classes);
    const Grid& grid = at.grid;
    const float* size = anchor_sizes + 2 * (grid.first_anchor + at.anchor);
    const float across = (sigmoid(at[kX]) - 0.5f) * grid.centre_scale + 0.5f;
    const float down = (sigmoid(at[kY]) - 0.5f) * grid.centre_scale + 0.5f;
    const float x = (at.cell % grid.columns + across) * canvas_width / grid.columns;
    const float y = (at.cell / grid.columns + down) * canvas_height / grid.rows;
    const float half_width = 0.5f * std::exp(at[kLogWidth]) * size[0];
    const float half_height = 0.5f * std::exp(at[kLogHeight]) * size[1];
    box = {x - half_width, y - half_height, x + half_width, y + half_height};
    return is_finite(box.area());
  }
};

ROISERVE_ANYWHERE float score_of(const GridBoxes& source, const Selection<float>&, int64_t image,
                                 int64_t index) {
  const GridBoxes::Prior prior = source.prior(image, index / source.classes);
  return sigmoid(prior[GridBoxes::kObjectness]) *
         sigmoid(prior[GridBoxes::kFirstClass + int(index % source.classes)]);
}

ROISERVE_ANYWHERE int64_t label_of(const GridBoxes& source, const Selection<float>&, int64_t,
                                   int64_t index) {
  return index % source.classes;
}

}  // namespace roiserve
