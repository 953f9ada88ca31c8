// The matrix product under everything: C = A B + addend, in tiles held in registers.
#pragma once

#include <type_traits>

#include "../threads.h"
#include "vec.h"

namespace rondel::RONDEL_ISA {

constexpr Index kPanel = kPanelVectors * kLanes;  // columns of B that a tile covers
constexpr Index kDepthBlock = 256;                // rows of a panel that stay in the nearest caches
constexpr Index kRowBlock = 32 * kTileRows;       // rows of A that stay cached over all panels

// Strides count elements.
template <class B = float>
struct Product {
  const float* a;
  Index a_row, a_depth;
  const B* b;  // readable up to the next whole vector past `columns`
  Index b_depth, b_panel;
  float* c;
  Index c_row;
  const float* addend;  // null, a bias with stride 0, or C itself
  Index addend_row;
  Index rows, columns, depth;
  const float* scales = nullptr;  // of the columns of a narrow B
  const B* ahead = nullptr;       // for a tile: `depth` cache lines that later ones will need
  Index ahead_step = kPad;
};

// Stores the sums of a tile's row i and vector j.
template <int kVectors, class B>
RONDEL_INLINE void finish(const Product<B>& p, int i, int j, Vec total) {
  const Index n = j + 1 < kVectors ? kLanes : p.columns - (kVectors - 1) * kLanes;
  if constexpr (!std::is_same_v<B, float>) total *= load(p.scales + j * kLanes);
  if (p.addend) total += load_up_to(p.addend + i * p.addend_row + j * kLanes, n);
  store_up_to(p.c + i * p.c_row + j * kLanes, total, n);
}

// A tile of kRows x kVectors, which may span several panels. Only its last vector may be partial.
template <int kRows, int kVectors, class B>
void tile(const Product<B>& p) {
  const float* a = p.a;
  const B *b = p.b, *ahead = p.ahead;
  const Index a_row = p.a_row, a_depth = p.a_depth, b_depth = p.b_depth, b_panel = p.b_panel;
  const Index ahead_step = p.ahead_step;
  Vec total[kRows][kVectors];
  RONDEL_UNROLL for (int i = 0; i < kRows; ++i) {
    RONDEL_UNROLL for (int j = 0; j < kVectors; ++j) {
      total[i][j] = Vec{};
      __builtin_prefetch(p.c + i * p.c_row + j * kLanes, 1);
    }
  }
  for (Index k = p.depth; k > 0; --k, a += a_depth, b += b_depth) {
    if (kRows > 2) __builtin_prefetch(ahead += ahead_step, 0, 2);
    Vec weights[kVectors];
    RONDEL_UNROLL for (int j = 0; j < kVectors; ++j)
      weights[j] = load(b + j / kPanelVectors * b_panel + j % kPanelVectors * kLanes);
    RONDEL_UNROLL for (int i = 0; i < kRows; ++i) {
      const Vec x = splat(a[i * a_row]);
      RONDEL_UNROLL for (int j = 0; j < kVectors; ++j) total[i][j] += x * weights[j];
    }
  }
  RONDEL_UNROLL for (int i = 0; i < kRows; ++i) {
    RONDEL_UNROLL for (int j = 0; j < kVectors; ++j) finish<kVectors>(p, i, j, total[i][j]);
  }
}

template <int kRows = kTileRows, int kVectors = kPanelVectors, class Tile>
RONDEL_INLINE void any_tile(const Tile& t, Index rows, Index columns) {
  if constexpr (kRows > 1)
    if (rows < kRows) return any_tile<kRows - 1, kVectors>(t, rows, columns);
  if constexpr (kVectors > 1)
    if (columns <= (kVectors - 1) * kLanes) return any_tile<kRows, kVectors - 1>(t, rows, columns);
  tile<kRows, kVectors>(t);
}

// A single row takes this many vectors at once: fewer sums would wait on each other.
constexpr int kRowVectors = 8;

// One panel, or kRowVectors of a single row, of the rows [first, last). While its tiles work on one
// block of B, they fetch the next, which may lie in the panel `onward` of this one.
template <class B>
void strip(const Product<B>& p, Index first, Index last, Index column, Index columns, Index onward) {
  const Index tiles = ceil_div(last - first, kTileRows);
  const Index height = tiles == 1 ? last - first : (last - first) / tiles;
  const Index taller = last - first - height * tiles;
  Product<B> t = p;
  t.columns = columns;
  if (p.scales) t.scales += column;
  const bool packed = p.b_depth == kPanel;
  t.ahead_step = packed ? kPad : p.b_depth;
  for (Index k = 0; k < most(p.depth, 1); k += kDepthBlock) {
    t.depth = least(kDepthBlock, p.depth - k);
    t.b = p.b + column / kPanel * p.b_panel + k * p.b_depth;
    const float* addend = k ? p.c : p.addend;
    t.addend_row = k ? p.c_row : p.addend_row;
    const Index next = k + kDepthBlock < p.depth ? kDepthBlock * kPanel : onward * p.b_panel - k * kPanel;
    for (Index i = 0, row = first; i < tiles; ++i, row += t.rows) {
      t.rows = height + (i < taller);
      t.a = p.a + row * p.a_row + k * p.a_depth;
      t.ahead = t.b;
      if (i < kPanel / kPad) t.ahead += packed ? next + i * t.depth * kPad : kPanel + i * kPad;
      t.c = p.c + row * p.c_row + column;
      t.addend = addend ? addend + row * t.addend_row + column : nullptr;
      columns > kPanel ? tile<1, kRowVectors>(t) : any_tile(t, t.rows, columns);
    }
  }
}

// A product of few rows is bound by loading the weights, and takes as long as one of this many.
constexpr Index kRowsPerLoad = 4;

// Going `backwards` on every other step starts with the panels that the step before left in the
// cache.
template <class B = float>
void multiply(Team team, const Product<B>& p, bool backwards = false) {
  constexpr Index kSpan = kRowVectors / kPanelVectors;
  const Index wide = p.rows == 1 ? p.columns / kPanel / kSpan : 0;
  const Index strips = ceil_div(p.columns, kPanel) - wide * (kSpan - 1);
  const Index blocks = ceil_div(p.rows, kRowBlock);
  const Index work = most(p.rows, kRowsPerLoad) * p.columns * p.depth;
  for_items(team, blocks * strips, work, backwards, [&](Index item) {
    const Index block = blocks > 1 ? item / strips : 0, s = item - block * strips;
    const Index column = (s + least(s, wide) * (kSpan - 1)) * kPanel;
    const Index columns = s < wide ? kSpan * kPanel : least(kPanel, p.columns - column);
    const Index first = block * kRowBlock;
    strip(p, first, least(first + kRowBlock, p.rows), column, columns, backwards ? -1 : 1);
  });
}

}  // namespace rondel::RONDEL_ISA
