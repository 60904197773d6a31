// How Winograd's F(4x4, 3x3) cuts maps into tiles (Lavin and Gray, 2016). The convolution has a
// stride of 1 and a padding of 1, and needs a quarter of the products.
#pragma once

#include <cstdint>

#include "geometry/scalar.h"

namespace roiserve::cpu {

struct WinogradTiles {
  static constexpr int kTile = 4;           // outputs on a tile's side
  static constexpr int kPatch = kTile + 2;  // the inputs that they read
  static constexpr int kPoints = kPatch * kPatch;

  // Where a tile's first output lies. A tile past the last lies below its image.
  struct Place {
    int64_t image, y, x;
  };

  int64_t images, height, width;

  int64_t count() const { return images * ceil_div(height, kTile) * ceil_div(width, kTile); }

  Place place_of(int64_t tile) const {
    if (tile >= count()) return {0, height + 1, 0};
    const int64_t down = ceil_div(height, kTile), across = ceil_div(width, kTile);
    return {tile / (down * across), tile / across % down * kTile, tile % across * kTile};
  }

  int64_t cell_at(Place place, int row, int column) const {
    return (place.image * height + place.y + row) * width + place.x + column;
  }

  // The first channel of each cell that a tile reads, or `padding` outside the maps.
  template <class T>
  void find_patch(Place place, const T* maps, int64_t channels, const T* padding,
                  const T* (&cells)[kPatch][kPatch]) const {
    for (int row = 0; row < kPatch; ++row) {
      for (int column = 0; column < kPatch; ++column) {
        const int64_t y = place.y + row - 1, x = place.x + column - 1;
        const bool is_inside = y >= 0 && y < height && x >= 0 && x < width;
        cells[row][column] =
            is_inside ? maps + cell_at(place, row - 1, column - 1) * channels : padding;
      }
    }
  }
};

}  // namespace roiserve::cpu
