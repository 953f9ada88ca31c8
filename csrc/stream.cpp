#include "stream.h"

#include <algorithm>
#include <stdexcept>

#include "threads.h"

namespace rondel {

namespace {

// The steps whose input products are computed at once: 96 frames, or fewer if they are very wide.
Index chunk_of(const std::vector<Call>& layers) {
  Index widest = 1;
  for (const Call& call : layers) widest = most(widest, call.layout.frame);
  return ceil_div(std::clamp<Index>((1 << 20) / widest, 1, 96), layers[0].rows);
}

}  // namespace

Stream::Stream(const Kernels& kernels, const std::vector<Call>& given, Skip skip)
    : most_rows(given[0].rows),
      layers(given.size()),
      input(given[0].layout.inputs.at(0)),
      skip_(skip),
      chunk_(chunk_of(given)) {
  calls_.reserve(layers);
  Index widest = 0;
  for (Index i = 0; i < layers; ++i) {
    const Layout& l = given[i].layout;
    const bool fits = l.inputs == std::vector{i ? output : input} && l.outputs.size() == 1 &&
                      (!i || skip != Skip::add || l.outputs[0] == output);
    if (!fits) throw std::invalid_argument("the layers do not fit each other");
    output = l.outputs[0] + (skip == Skip::concat ? output : 0);
    if (i + 1 < layers) widest = most(widest, output);
    for (const Part& part : l.carried) state_size += part.width;
    calls_.push_back(given[i]);
    calls_[i].steps = chunk_;
    calls_[i].x = &x_;
    Plan* plan = new (scratch_.array<Plan>(1)) Plan(calls_[i], scratch_);
    plan->chunk = chunk_;
    lanes_.push_back(plan->lanes);
    steppers_.push_back(kernels.stepper(calls_[i], *plan, scratch_));
  }
  for (float*& buffer : buffers_) buffer = scratch_.floats(chunk_ * most_rows * widest);
}

// Calls visit(the caller's floats, the kernel's, how many) for each part of each row's state.
template <class Visit>
void Stream::for_states(float* state, Index rows, const Visit& visit) const {
  for (Index row = 0; row < rows; ++row) {
    for (Index i = 0; i < layers; ++i) {
      for (const auto [at, width] : calls_[i].layout.carried) {
        visit(state, steppers_[i].state + row * steppers_[i].state_stride + at, width);
        state += width;
      }
    }
  }
}

void Stream::run(const float* x, Index steps, Index rows, float* y, float* state) {
  const FlushDenormals flush;
  for (Lane* lane : lanes_) lane->count = rows;
  for_states(state, rows, [](float* theirs, float* ours, Index n) {
    std::copy_n(theirs, n, ours);
    std::fill(ours + n, ours + padded(n), 0.0f);  // where a NaN in an earlier frame may have got
  });
  for (Index first = 0; first < steps; first += chunk_) {
    const Index count = least(chunk_, steps - first);
    float* in = const_cast<float*>(x) + first * rows * input;
    for (Index i = 0; i < layers; ++i) {
      const Index read = calls_[i].layout.inputs[0], kept = i && skip_ == Skip::concat ? read : 0;
      const Index width = kept + calls_[i].layout.outputs[0];
      float* out = i + 1 == layers ? y + first * rows * output : buffers_[i % 2];
      x_ = {in, rows * read, read, 1, nullptr};
      steppers_[i].run(steppers_[i].pass, count, {out + kept, rows * width, width, 1, nullptr},
                       turn_);
      for (Index frame = 0; kept && frame < count * rows; ++frame)
        std::copy_n(in + frame * kept, kept, out + frame * width);
      if (i && skip_ == Skip::add)
        for (Index j = 0; j < count * rows * width; ++j) out[j] += in[j];
      in = out;
    }
    turn_ ^= count & 1;
  }
  for_states(state, rows,
             [](float* theirs, float* ours, Index n) { std::copy_n(ours, n, theirs); });
}

}  // namespace rondel
