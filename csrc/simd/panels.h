// A matrix that is packed for its products, in float32 or in a narrow type.
#pragma once

#include "../scratch.h"
#include "bfloat16.h"
#include "narrow.h"

namespace rondel::RONDEL_ISA {

struct Matrix {
  float* data;
  Index stride;

  RONDEL_INLINE float* operator[](Index row) const { return data + row * stride; }
  RONDEL_INLINE Matrix from(Index row, Index column = 0) const {
    return {data + row * stride + column, stride};
  }
};

inline Matrix matrix(Scratch& scratch, Index rows, Index columns) {
  return {scratch.floats(rows * skewed(columns)), skewed(columns)};
}

// Where a column starts in a packed matrix of `depth` rows.
RONDEL_INLINE float* panel_column(float* packed, Index column, Index depth) {
  return packed + column / kPanel * kPanel * depth + column % kPanel;
}

// Transposes up to kLanes rows of `depth` weights into a vector of a panel's columns.
RONDEL_INLINE void pack_transposed(const float* from, Index stride, Index rows, Index depth, float* to) {
  Index k = 0;
#if defined(__AVX2__) && !defined(__AVX512F__)
  // Shuffles across a vector's halves are slow, so the loads put the halves in their places.
  for (; rows >= kLanes && k + 4 <= depth; k += 4) {
    Vec v[4];
  RONDEL_UNROLL for (int i = 0; i < 4; ++i) v[i] = _mm256_loadu2_m128(from + (i + 4) * stride + k, from + i * stride + k);
    const Vec low[] = {_mm256_unpacklo_ps(v[0], v[1]), _mm256_unpacklo_ps(v[2], v[3])};
    const Vec high[] = {_mm256_unpackhi_ps(v[0], v[1]), _mm256_unpackhi_ps(v[2], v[3])};
    store(to + k * kPanel, _mm256_shuffle_ps(low[0], low[1], 0x44));
    store(to + (k + 1) * kPanel, _mm256_shuffle_ps(low[0], low[1], 0xee));
    store(to + (k + 2) * kPanel, _mm256_shuffle_ps(high[0], high[1], 0x44));
    store(to + (k + 3) * kPanel, _mm256_shuffle_ps(high[0], high[1], 0xee));
  }
#endif
  for (; k < depth; k += kLanes) {
    Vec v[kLanes];
  RONDEL_UNROLL for (int i = 0; i < kLanes; ++i)
      v[i] = i < rows ? load_up_to(from + i * stride + k, depth - k) : Vec{};
    transpose(v);
    RONDEL_UNROLL for (int i = 0; i < kLanes; ++i)
      if (k + i < depth) store(to + (k + i) * kPanel, v[i]);
  }
}

// How the weights of a call are to be held.
struct Packing {
  bool wanted;
  Team team;
  Precision precision = Precision::float32;
};

class Panels {
 public:
  Panels() = default;

  // fill(floats, begin, end) packs the columns [begin, end), up to a whole vector.
  template <class Fill>
  Panels(Index depth, Index columns, Packing how, Scratch& scratch, const Fill& fill)
      : depth_(depth), columns_(columns), held_(pays(how.precision) ? how.precision : Precision::float32) {
    const Index panels = ceil_div(columns, kPanel);
    const bool scaled = held_ != Precision::float32 && held_ != Precision::bfloat16;
    Scratch temporary;
    float* floats = (scaled ? temporary : scratch).floats(panels * kPanel * depth);
    for_ranges(how.team, panels, 16 * columns * depth, [&](Index begin, Index end) {
      fill(floats, begin * kPanel, least(end * kPanel, columns));
      for (Index i = begin; held_ == Precision::bfloat16 && i < end; ++i)
        pair_rows(floats + i * kPanel * depth, kPanel, depth, 0, least(kPanel, columns - i * kPanel));
    });
    data_ = floats;
    if (how.precision == Precision::float32 || how.precision == Precision::bfloat16) return;
    if (scaled) {
      scales_ = scratch.floats(panels * kPanel);
      data_ = scratch.bytes(panels * kPanel * (in_bytes(held_) ? byte_depth() : 2 * depth));
    }
    for (Index j = 0; j < columns; j += kLanes) narrow(panel_column(floats, j, depth), j, how.precision);
  }

  explicit operator bool() const { return data_; }

  // out = in matrix + addend.
  RONDEL_INLINE void operator()(Team team, Matrix in, Index rows, Matrix addend, Matrix out, bool backwards) const {
    const auto product = [&]<class B>(const B* b, Index depth) {
      return Product<B>{in.data,    in.stride,   1,             b,    kPanel,   kPanel * depth, out.data,
                        out.stride, addend.data, addend.stride, rows, columns_, depth_,         scales_};
    };
#ifdef __AVX512F__
    if (held_ == Precision::int8_vnni)
      return multiply_bytes<true>(team, product(static_cast<std::int8_t*>(data_), byte_depth()), backwards);
#endif
#ifdef __AVX2__
    if (held_ == Precision::bfloat16) return multiply_pairs(team, product(static_cast<Pair*>(data_), depth_), backwards);
    if (held_ == Precision::int8)
      return multiply_bytes<false>(team, product(static_cast<std::int8_t*>(data_), byte_depth()), backwards);
    if (held_ == Precision::float16)
      return multiply(team, product(static_cast<Half*>(data_), depth_), backwards);
#endif
    multiply(team, product(static_cast<float*>(data_), depth_), backwards);
  }

 private:
  Index byte_depth() const { return ceil_div(depth_, kByteDepth) * kByteDepth; }

  // A matrix that fits the nearest cache gains nothing by its size, and the widening has a cost.
  bool pays(Precision precision) const {
    if (precision == Precision::bfloat16) return kNarrowTiles;
    if (in_bytes(precision)) return kNarrowTiles && depth_ >= 48 && depth_ * columns_ >= 8192;
    return kNarrowTiles && depth_ * columns_ >= 16384;
  }

  // Rounds a vector of columns, in place or into the narrow panels. A float16's scale is a power
  // of two, which rounds nothing.
  void narrow(float* floats, Index column, Precision precision) const {
    const auto weights = [&](Index k) { return load_up_to(floats + k * kPanel, columns_ - column); };
    const bool bytes = in_bytes(precision);
    Vec largest{}, poison{};
    for (Index k = 0; k < depth_; ++k) {
      largest = magnitude(weights(k)) > largest ? magnitude(weights(k)) : largest;
      poison += weights(k) * 0.0f;
    }
    const Vec power = from_bits(bits(largest) & 0x7f800000u);
    const Vec scale = largest < 0x1p-100f ? splat(1) : bytes ? largest / kLargestByte : 2.0f * power;
    if (scales_) store(scales_ + column, scale + poison);
    for (Index k = 0; k < depth_; ++k) {
      const Vec share = poison == 0 ? weights(k) / scale : Vec{};
      const Vec rounded = bytes ? nearest(share) : nearest_half(share);
      scales_ ? put(column, k, rounded) : store(floats + k * kPanel, rounded * scale + poison);
    }
    for (Index k = depth_; in_bytes(held_) && k < byte_depth(); ++k) put(column, k, Vec{});
  }

  void put([[maybe_unused]] Index column, [[maybe_unused]] Index k, [[maybe_unused]] Vec rounded) const {
#ifdef __AVX2__
    const Index panel = column / kPanel * kPanel, place = column % kPanel;
    if (held_ == Precision::float16)
      return store(static_cast<Half*>(data_) + panel * depth_ + k * kPanel + place, rounded);
    auto* to = static_cast<std::int8_t*>(data_) + panel * byte_depth() + 2 * (k / 2 * kPanel + place);
    for (int i = 0; i < kLanes; ++i) {
      to[2 * i + k % 2] = static_cast<std::int8_t>(rounded[i]);
    }
#endif
  }

  Index depth_ = 0, columns_ = 0;
  Precision held_ = Precision::float32;
  void* data_ = nullptr;
  float* scales_ = nullptr;
};

}  // namespace rondel::RONDEL_ISA
