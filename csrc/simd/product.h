// The matrix product under everything: C = A B + addend, in tiles held in registers.
#pragma once

#include "vec.h"

namespace rondel::RONDEL_ISA {

constexpr Index kPanel = kPanelVectors * kLanes;  // columns of B that a tile covers
constexpr Index kDepthBlock = 256;                // rows of a panel that stay in the nearest caches
constexpr Index kRowBlock = 32 * kTileRows;       // rows of A that stay cached over all panels

// Strides count floats.
struct Product {
  const float* a;
  Index a_row, a_depth;
  const float* b;  // readable up to the next whole vector past `columns`
  Index b_depth, b_panel;
  float* c;
  Index c_row;
  const float* addend;  // null, a bias with stride 0, or C itself
  Index addend_row;
  Index rows, columns, depth;
};

// A tile of kRows x kVectors, which may span several panels. Only its last vector may be partial.
template <int kRows, int kVectors>
void tile(const Product& p) {
  const float *a = p.a, *b = p.b;
  const Index a_row = p.a_row, a_depth = p.a_depth, b_depth = p.b_depth, b_panel = p.b_panel;
  Vec total[kRows][kVectors];
  RONDEL_UNROLL for (int i = 0; i < kRows; ++i) {
    RONDEL_UNROLL for (int j = 0; j < kVectors; ++j) {
      total[i][j] = Vec{};
      __builtin_prefetch(p.c + i * p.c_row + j * kLanes, 1);
    }
  }
  for (Index k = p.depth; k > 0; --k, a += a_depth, b += b_depth) {
    Vec weights[kVectors];
    RONDEL_UNROLL for (int j = 0; j < kVectors; ++j)
      weights[j] = load(b + j / kPanelVectors * b_panel + j % kPanelVectors * kLanes);
    RONDEL_UNROLL for (int i = 0; i < kRows; ++i) {
      const Vec x = splat(a[i * a_row]);
      RONDEL_UNROLL for (int j = 0; j < kVectors; ++j) total[i][j] += x * weights[j];
    }
  }
  const Index last = p.columns - (kVectors - 1) * kLanes;
  RONDEL_UNROLL for (int i = 0; i < kRows; ++i) {
    RONDEL_UNROLL for (int j = 0; j < kVectors; ++j) {
      const Index n = j + 1 < kVectors ? kLanes : last;
      if (p.addend) total[i][j] += load_up_to(p.addend + i * p.addend_row + j * kLanes, n);
      store_up_to(p.c + i * p.c_row + j * kLanes, total[i][j], n);
    }
  }
}

template <int kRows = kTileRows, int kVectors = kPanelVectors>
RONDEL_INLINE void any_tile(const Product& p) {
  if constexpr (kRows > 1)
    if (p.rows < kRows) return any_tile<kRows - 1, kVectors>(p);
  if constexpr (kVectors > 1)
    if (p.columns <= (kVectors - 1) * kLanes) return any_tile<kRows, kVectors - 1>(p);
  tile<kRows, kVectors>(p);
}

// A single row takes this many vectors at once: fewer sums would wait on each other.
constexpr int kRowVectors = 8;

// One panel, or kRowVectors of a single row, of the rows [first, last).
RONDEL_INLINE void strip(const Product& p, Index first, Index last, Index column, Index columns) {
  const Index tiles = ceil_div(last - first, kTileRows);
  const Index height = tiles == 1 ? last - first : (last - first) / tiles;
  const Index taller = last - first - height * tiles;
  Product t = p;
  t.columns = columns;
  for (Index k = 0; k < most(p.depth, 1); k += kDepthBlock) {
    t.depth = least(kDepthBlock, p.depth - k);
    t.b = p.b + column / kPanel * p.b_panel + k * p.b_depth;
    const float* addend = k ? p.c : p.addend;
    t.addend_row = k ? p.c_row : p.addend_row;
    for (Index i = 0, row = first; i < tiles; ++i, row += t.rows) {
      t.rows = height + (i < taller);
      t.a = p.a + row * p.a_row + k * p.a_depth;
      t.c = p.c + row * p.c_row + column;
      t.addend = addend ? addend + row * t.addend_row + column : nullptr;
      columns > kPanel ? tile<1, kRowVectors>(t) : any_tile(t);
    }
  }
}

// Computes the panels [begin, end) of a product. Going `backwards` on every
// other step starts with the panels that the step before left in the cache.
inline void multiply(const Product& p, Index begin, Index end, bool backwards = false) {
  constexpr Index kSpan = kRowVectors / kPanelVectors;
  const Index wide = p.rows == 1 ? (least(end, p.columns / kPanel) - begin) / kSpan : 0;
  const Index strips = end - begin - wide * (kSpan - 1);
  for (Index row = 0; row < p.rows; row += kRowBlock) {
    for (Index i = 0; i < strips; ++i) {
      const Index s = backwards ? strips - 1 - i : i;
      const Index column = (begin + s + least(s, wide) * (kSpan - 1)) * kPanel;
      const Index columns = s < wide ? kSpan * kPanel : least(kPanel, p.columns - column);
      strip(p, row, least(row + kRowBlock, p.rows), column, columns);
    }
  }
}

}  // namespace rondel::RONDEL_ISA
