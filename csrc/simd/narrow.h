// Products with weights of 16 or 8 bits, which the tiles widen as they load them. Each column has
// a scale. Sums are in float32 or, within a block of the depth, in int32.
#pragma once

#include "functions.h"
#include "product.h"

namespace rondel::RONDEL_ISA {

// Elsewhere narrow weights are widened when they are packed.
#ifdef __AVX2__
constexpr bool kNarrowTiles = true;
#else
constexpr bool kNarrowTiles = false;
#endif

constexpr float kLargestByte = 127, kLargestShort = 32767;

// To the nearest integer, for |x| < 2^22.
RONDEL_INLINE Vec nearest(Vec x) {
  return (x + 0x1.8p23f) - 0x1.8p23f;
}

// To the nearest float16, for |x| <= 1: adding a power of two pushes the other bits out.
RONDEL_INLINE Vec nearest_half(Vec x) {
  Vec power = from_bits(bits(x) & 0x7f800000u);
  power = (power < 0x1p-14f ? splat(0x1p-14f) : power) * 0x1.8p13f;
  return (x + power) - power;
}

#ifdef __AVX2__

using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = std::int16_t __attribute__((vector_size(2 * kLanes)));

// `pairs` widens two bytes for each lane, and `pair_products` adds the products of such pairs.
#ifdef __AVX512F__
RONDEL_INLINE Ints pairs(const std::int8_t* p) {
  return Ints(_mm512_cvtepi8_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(p))));
}
RONDEL_INLINE Ints pair_products(Ints a, Ints b) {
  return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
}
#else
RONDEL_INLINE Ints pairs(const std::int8_t* p) {
  return Ints(_mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(p))));
}
RONDEL_INLINE Ints pair_products(Ints a, Ints b) {
  return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}
#endif

// The depth over which products of bytes and shorts cannot overflow an int32.
constexpr Index kShortDepth = 512;
constexpr Index kShortRows = 8 * kTileRows;

// Some rows of A as shorts, each with a scale of its own, so that no row depends on another.
struct ShortRows {
  alignas(64) std::int16_t values[kShortRows][kShortDepth + 2 * kPad];
  float scales[kShortRows];

  // A row that is not finite gets the scale NaN.
  RONDEL_INLINE void set(Index i, const float* a, Index depth) {
    Vec largest{}, poison{};
    for (Index k = 0; k < depth; k += kLanes) {
      const Vec x = load_up_to(a + k, depth - k), size = magnitude(x);
      largest = size > largest ? size : largest;
      poison += x * 0.0f;
    }
    RONDEL_UNROLL for (int n = 1; n < kLanes; n *= 2) {
      const Vec low = zip_low(largest, largest), high = zip_high(largest, largest);
      largest = low > high ? low : high;
    }
    const float inverse = largest[0] > 0x1p-100f ? kLargestShort / largest[0] : 0;
    scales[i] = largest[0] / kLargestShort + sum(poison);
    for (Index k = 0; k < depth; k += kLanes) {
      // The low bits of the sum are the integer.
      const Vec shifted = load_up_to(a + k, depth - k) * inverse + 0x1.8p23f;
      const Shorts row = __builtin_convertvector(Ints(shifted), Shorts);
      __builtin_memcpy(&values[i][k], &row, sizeof row);
    }
  }
};

// A panel of bytes is [depth / 2][kPanel][2]. `p` describes C, the addend and the scales.
struct ByteTile {
  Product<std::int8_t> p;
  const ShortRows* a;
  Index first;  // of its rows
};

template <int kRows, int kVectors>
void tile(const ByteTile& t) {
  const Product<std::int8_t>& p = t.p;
  const std::int8_t* b = p.b;
  const std::int16_t* a = t.a->values[t.first];
  const Index b_panel = p.b_panel;
  Ints total[kRows][kVectors] = {};
  for (Index k = (p.depth + 1) / 2; k > 0; --k, a += 2, b += 2 * kPanel) {
    if (kRows > 2) __builtin_prefetch(b + 1024);
    Ints weights[kVectors];
    RONDEL_UNROLL for (int j = 0; j < kVectors; ++j)
      weights[j] = pairs(b + j / kPanelVectors * b_panel + j % kPanelVectors * 2 * kLanes);
    RONDEL_UNROLL for (int i = 0; i < kRows; ++i) {
      std::int32_t pair;
      __builtin_memcpy(&pair, a + i * (kShortDepth + 2 * kPad), sizeof pair);
      RONDEL_UNROLL for (int j = 0; j < kVectors; ++j) {
        total[i][j] += pair_products(pair + Ints{}, weights[j]);
        __asm__("" : "+v"(total[i][j]));  // else GCC computes all products first, and spills them
      }
    }
  }
  RONDEL_UNROLL for (int i = 0; i < kRows; ++i) {
    RONDEL_UNROLL for (int j = 0; j < kVectors; ++j)
      finish<kVectors>(p, i, j, __builtin_convertvector(total[i][j], Vec) * t.a->scales[t.first + i]);
  }
}

// The panels [begin, end) of a block of rows and of the depth.
inline void byte_panels(const Product<std::int8_t>& block, const ShortRows& a, Index begin, Index end, bool backwards) {
  constexpr Index kSpan = kRowVectors / kPanelVectors;
  const Index span = block.rows == 1 ? kSpan : 1, strips = ceil_div(end - begin, span);
  const Index tiles = ceil_div(block.rows, kTileRows);
  for (Index s = 0; s < strips; ++s) {
    const Index start = begin + (backwards ? strips - 1 - s : s) * span;
    const bool wide = span > 1 && start + span <= end && (start + span) * kPanel <= block.columns;
    for (Index panel = start; panel < least(start + span, end); panel += wide ? span : 1) {
      const Index column = panel * kPanel;
      ByteTile t{block, &a, 0};
      t.p.b += panel * block.b_panel;
      t.p.scales += column;
      t.p.columns = wide ? span * kPanel : least(kPanel, block.columns - column);
      for (Index i = 0; i < tiles; ++i, t.first += t.p.rows) {
        t.p.rows = block.rows / tiles + (i < block.rows % tiles);
        t.p.c = block.c + t.first * block.c_row + column;
        t.p.addend = block.addend ? block.addend + t.first * block.addend_row + column : nullptr;
        wide ? tile<1, kRowVectors>(t) : any_tile(t, t.p.rows, t.p.columns);
      }
    }
  }
}

inline void multiply(Team team, const Product<std::int8_t>& p, bool backwards) {
  const Index panels = ceil_div(p.columns, kPanel), blocks = ceil_div(p.rows, kShortRows);
  const Index work = most(p.rows, kRowsPerLoad / 2) * p.columns * p.depth / 2;
  for_ranges(team, panels, work, [&](Index begin, Index end) {
    ShortRows a;
    for (Index i = 0; i < blocks; ++i) {
      const Index row = p.rows * i / blocks;
      Product<std::int8_t> block = p;
      block.rows = p.rows * (i + 1) / blocks - row;
      block.c += row * p.c_row;
      for (Index k = 0; k < p.depth; k += kShortDepth) {
        block.depth = least(kShortDepth, p.depth - k);
        block.b = p.b + k * kPanel;
        block.addend = k ? block.c : p.addend ? p.addend + row * p.addend_row : nullptr;
        block.addend_row = k ? p.c_row : p.addend_row;
        for (Index r = 0; r < block.rows; ++r) a.set(r, p.a + (row + r) * p.a_row + k, block.depth);
        byte_panels(block, a, begin, end, backwards);
      }
    }
  });
}

#endif

}  // namespace rondel::RONDEL_ISA
