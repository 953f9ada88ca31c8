// Products with weights of 16 or 8 bits, which the tiles widen as they load them. Each column has
// a scale. Sums are in float32 or, within a block of the depth, in int32.
#pragma once

#include "exponentials.h"
#include "product.h"

namespace rondel::RONDEL_ISA {

// Elsewhere narrow weights are widened when they are packed.
#ifdef __AVX2__
constexpr bool kNarrowTiles = true;
#else
constexpr bool kNarrowTiles = false;
#endif

constexpr Index kByteDepth = 4;  // a panel of bytes is padded with zeros to a multiple of this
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

// Two bytes for each lane, as shorts.
RONDEL_INLINE Ints pairs(const std::int8_t* p) {
#ifdef __AVX512F__
  return Ints(_mm512_cvtepi8_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(p))));
#else
  return Ints(_mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(p))));
#endif
}

// Adds the products of each lane's two shorts.
template <bool kVnni>
RONDEL_INLINE Ints add_pair_products(Ints sum, Ints a, Ints b) {
  [[maybe_unused]] Ints products;
  if constexpr (kVnni)
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  else
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
            : "+v"(sum), "=v"(products)
            : "v"(a), "v"(b));
  return sum;
}

RONDEL_INLINE Ints splat_pair(const void* p) {
  std::int32_t pair;
  __builtin_memcpy(&pair, p, sizeof pair);
  return pair + Ints{};
}

// The depth over which products of bytes and shorts cannot overflow an int32.
constexpr Index kShortDepth = 512;
constexpr Index kShortStride = kShortDepth + 2 * kPad;
constexpr Index kShortRows = 8 * kTileRows;

// Some rows of A as shorts, each with a scale of its own, so that no row depends on another.
struct ShortRows {
  alignas(64) std::int16_t values[kShortRows][kShortStride];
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

// A panel of bytes is [depth / 2][kPanel][2]. The tile's rows of A start at `first`.
template <int kRows, int kVectors, bool kVnni>
void byte_tile(const Product<std::int8_t>& p, const Tile<std::int8_t>& t, const ShortRows& rows, Index first) {
  const std::int8_t* b = t.b;
  const std::int16_t* a = rows.values[first];
  const Index b_panel = p.b_panel;
  Ints total[kRows][kVectors];
  RONDEL_EACH_SUM total[i][j] = Ints{};
  for (Index left = t.depth; left > 0; left -= kByteDepth) {
    if (kRows > 3) __builtin_prefetch(b + 1024);
    RONDEL_UNROLL for (int k = 0; k < kByteDepth; k += 2, a += 2, b += 2 * kPanel) {
      Ints weights[kVectors];
      RONDEL_UNROLL for (int j = 0; j < kVectors; ++j)
        weights[j] = pairs(b + j / kPanelVectors * b_panel + j % kPanelVectors * 2 * kLanes);
      RONDEL_EACH_SUM total[i][j] = add_pair_products<kVnni>(total[i][j], splat_pair(a + i * kShortStride), weights[j]);
    }
  }
  Vec sums[kRows][kVectors];
  RONDEL_EACH_SUM sums[i][j] = __builtin_convertvector(total[i][j], Vec) * rows.scales[first + i];
  finish(t, p.c_row, sums);
}

template <bool kVnni>
void multiply_bytes(Team team, const Product<std::int8_t>& p, bool backwards) {
  const Strips strips(p.rows, p.columns);
  const Index blocks = ceil_div(p.rows, kShortRows);
  const Index work = most(p.rows, kRowsPerLoad / 2) * p.columns * p.depth / 2;
  for_ranges(team, strips.count, work, [&](Index begin, Index end) {
    ShortRows a;
    for (Index index = 0; index < blocks; ++index) {
      const Index first = p.rows * index / blocks, count = p.rows * (index + 1) / blocks - first;
      const RowBlock block(first, count);
      for (Index k = 0; k < p.depth; k += kShortDepth) {
        Tile<std::int8_t> t{.addend_row = k ? p.c_row : p.addend_row, .depth = least(kShortDepth, p.depth - k)};
        const float* addend = k ? p.c : p.addend;
        for (Index r = 0; r < count; ++r) a.set(r, p.a + (first + r) * p.a_row + k, t.depth);
        for (Index n = begin; n < end; ++n) {
          const Index s = backwards ? begin + end - 1 - n : n, column = strips.start(s);
          t.b = p.b + column / kPanel * p.b_panel + k * kPanel;
          t.scales = p.scales + column;
          t.columns = strips.width(s);
          for (Index i = 0, row = first, rows; i < block.tiles; ++i, row += rows) {
            rows = block.height + (i < block.taller);
            t.c = p.c + row * p.c_row + column;
            t.addend = addend ? addend + row * t.addend_row + column : nullptr;
            with_tile(rows, t.columns, [&]<int kRows, int kVectors> { byte_tile<kRows, kVectors, kVnni>(p, t, a, row - first); });
          }
        }
      }
    }
  });
}

#endif

}  // namespace rondel::RONDEL_ISA
