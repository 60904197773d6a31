// Box arithmetic. A box's width is x2 - x1.
#pragma once

#include "geometry/scalar.h"

namespace roiserve {

template <class T>
struct Box {
  T x1, y1, x2, y2;

  ROISERVE_ANYWHERE T width() const { return x2 - x1; }
  ROISERVE_ANYWHERE T height() const { return y2 - y1; }
  ROISERVE_ANYWHERE T area() const { return width() * height(); }
};

template <class T>
ROISERVE_ANYWHERE T shared_area(const Box<T>& a, const Box<T>& b) {
  const T width = greater(T(0), lesser(a.x2, b.x2) - greater(a.x1, b.x1));
  const T height = greater(T(0), lesser(a.y2, b.y2) - greater(a.y1, b.y1));
  return width * height;
}

// When a box suppresses a worse one.
template <class T>
struct Overlap {
  T threshold;
  bool by_cover = false;  // the shared area is over the worse box's own, and not the union

  // A NaN coordinate, or two empty boxes, give NaN, which exceeds no threshold.
  ROISERVE_ANYWHERE bool suppresses(const Box<T>& a, const Box<T>& worse) const {
    const T shared = shared_area(a, worse), either = a.area() + worse.area() - shared;
    const T own = either == either ? worse.area() : either;
    return shared / (by_cover ? own : either) > threshold;
  }
};

// A move relative to a box (Ren et al., 2015, equation 2).
struct Delta {
  float x, y, log_width, log_height;
};

ROISERVE_ANYWHERE Box<float> moved(const Box<float>& box, const Delta& delta) {
  constexpr float kMaxLogGrowth = 4.1351666f;  // ln(1000 / 16), as in torchvision and Detectron2
  const float x = delta.x * box.width() + (box.x1 + 0.5f * box.width());
  const float y = delta.y * box.height() + (box.y1 + 0.5f * box.height());
  const float half_width = 0.5f * std::exp(lesser(delta.log_width, kMaxLogGrowth)) * box.width();
  const float half_height = 0.5f * std::exp(lesser(delta.log_height, kMaxLogGrowth)) * box.height();
  return {x - half_width, y - half_height, x + half_width, y + half_height};
}

ROISERVE_ANYWHERE Box<float> clipped(const Box<float>& box, float height, float width) {
  return {clamp(box.x1, 0.f, width), clamp(box.y1, 0.f, height), clamp(box.x2, 0.f, width),
          clamp(box.y2, 0.f, height)};
}

}  // namespace roiserve
