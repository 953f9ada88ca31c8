// What a call into the kernels consists of. Plain data, shared by every instruction set.
#pragma once

#include <cstdint>

// Code in shared headers is always inlined: of several out-of-line copies the linker keeps
// one, and it could be the one compiled for an instruction set that the machine lacks.
#define RONDEL_INLINE inline __attribute__((always_inline))

namespace rondel {

using Index = std::int64_t;

// Each gate is padded to a multiple of the widest vector, on every instruction set, so the
// size of what forward keeps for backward follows from the layer's sizes alone.
constexpr Index kPad = 16;
// With `recompute`, forward keeps the state of every 16th step and nothing else.
constexpr Index kCheckpointSteps = 16;

RONDEL_INLINE Index least(Index a, Index b) { return a < b ? a : b; }
RONDEL_INLINE Index most(Index a, Index b) { return a > b ? a : b; }
RONDEL_INLINE Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
RONDEL_INLINE Index padded(Index n) { return ceil_div(n, kPad) * kPad; }
// A row stride of an odd number of cache lines, which spreads a column over all cache sets.
RONDEL_INLINE Index skewed(Index n) {
  return padded(n) | kPad;
}

enum class Cell { rnn_tanh, rnn_relu, lstm, gru, gru_cho };

// A matrix as torch stores it: [gates * units, depth], row-major.
struct Weight {
  float* data;
  Index gates, units, depth;
};

// One direction's parameters, or their gradients. Those absent or unwanted are null.
struct Parameters {
  float *weight_ih, *weight_hh, *bias_ih, *bias_hh, *weight_hr;
  float *norm_ih, *norm_hh, *norm_c, *norm_c_bias;
};

// The sizes of a layer and of the padded rows that the kernels work on, in floats.
struct Layout {
  Layout(Cell cell, Index input, Index hidden, Index projection, bool normed);

  Weight input_weight(const Parameters& p) const;
  Weight stage_weight(const Parameters& p, int stage) const;

  Cell cell;
  bool projected, normed;
  int stages;
  Index input, hidden, output, gates;
  Index H, R;      // `hidden` and `output`, padded
  Index width;     // all gates: gates * H
  Index state;     // [h: R][c: H, LSTM only]
  Index operands;  // what the stages multiply: [first: R][second: H, if any]
  Index products;  // what they yield: [gates: width][projection: R, if any]
  Index second;    // where the second stage's share of `products` starts
  // A record is what backward needs of one row at one step:
  // [state before the step][the cell's activations][both normalised products and their scales]
  Index normed_at, record;
};

// Frames over time and rows. Strides count floats.
struct Sequence {
  float* data;
  Index step, row, unit;
  const Index* starts;  // for a packed sequence: the frame at which each step starts

  RONDEL_INLINE float* at(Index t, Index n) const {
    return data + (starts ? starts[t] * row : t * step) + n * row;
  }
};

// [directions, rows, output] and, for an LSTM, [directions, rows, hidden].
struct State {
  float *h, *c;
};

// The signature of torch_parallel_for.
using ParallelFor = std::int32_t (*)(Index, Index, Index, void (*)(Index, Index, void*), void*);

// Threads borrowed from the caller's runtime.
struct Team {
  ParallelFor parallel_for = nullptr;
  Index size = 1;
};

struct Call {
  Layout layout;
  Index directions, steps, rows;
  Parameters parameters[2];
  Sequence x;
  const Index* lengths;  // [rows]; null means `steps` for all
  const bool* resets;    // [steps, rows] or null
  const float* masks;    // recurrent dropout, [directions, rows, output] or null
  float* saved;          // [directions, saved_size]; null in inference
  Index saved_size;
  bool recompute;
  Team team;
};

struct Gradients {
  Sequence y;
  State final, initial;
  Sequence x[2];  // one for each direction; `data` is null if unwanted
  Parameters parameters[2];
};

// The summed cross-entropy of the logits y W' + bias, and its gradients unless `d_bias` is null.
struct Entropy {
  const float *y, *bias;
  Weight weight;
  const Index* targets;
  Index rows;
  float smoothing;
  float *dy, *d_weight, *d_bias;
  Team team;
};

// One layer of a Stream. `run` reads the call's x; `turn` is the parity of the steps so far.
struct Stepper {
  void (*run)(const Stepper&, Index steps, Sequence y, Index turn);
  void* pass;
  float *state, *records;
  Index state_stride, record_stride;
};

struct Plan;
class Scratch;

// The entry points of one instruction set.
struct Kernels {
  void (*forward)(const Call&, State initial, Sequence y, State final);
  void (*backward)(const Call&, const Gradients&);
  Stepper (*stepper)(const Call&, const Plan&, Scratch&);
  double (*cross_entropy)(const Entropy&);
};

}  // namespace rondel
