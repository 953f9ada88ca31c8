#include "stream.h"

#include <algorithm>
#include <stdexcept>

#include "threads.h"

namespace rondel {

constexpr Index kStreamFrames = 96;  // whose input products are computed at once

Stream::Stream(const Kernels& kernels, const std::vector<Call>& given, Skip skip)
    : rows(given[0].rows),
      layers(given.size()),
      input(given[0].layout.inputs.at(0)),
      state_widths(given[0].layout.carried.size()),
      skip_(skip),
      chunk_(ceil_div(kStreamFrames, rows)) {
  calls_.reserve(layers);
  Index widest = 0;
  for (Index i = 0; i < layers; ++i) {
    const Layout& l = given[i].layout;
    const bool fits = l.inputs == std::vector{i ? output : input} && l.outputs.size() == 1 &&
                      l.carried.size() == state_widths.size() &&
                      (!i || skip != Skip::add || l.outputs[0] == output);
    if (!fits) throw std::invalid_argument("the layers do not fit each other");
    output = l.outputs[0] + (skip == Skip::concat ? output : 0);
    widest = most(widest, output);
    for (std::size_t k = 0; k < state_widths.size(); ++k)
      state_widths[k] = most(state_widths[k], l.carried[k].width);
    calls_.push_back(given[i]);
    calls_[i].steps = chunk_;
    calls_[i].x = &x_;
    Plan* plan = new (scratch_.array<Plan>(1)) Plan(calls_[i], scratch_);
    plan->chunk = chunk_;
    steppers_.push_back(kernels.stepper(calls_[i], *plan, scratch_));
  }
  for (float*& buffer : buffers_) buffer = scratch_.floats(chunk_ * rows * widest);
  for (const Index width : state_widths) state_size += layers * rows * width;
}

// Calls visit(the caller's floats, the kernel's, how many) for each part of each row's state.
template <class Visit>
void Stream::for_states(float* state, const Visit& visit) const {
  for (std::size_t k = 0; k < state_widths.size(); ++k) {
    for (Index i = 0; i < layers; ++i) {
      const auto [at, width] = calls_[i].layout.carried[k];
      for (Index row = 0; row < rows; ++row, state += state_widths[k])
        visit(state, steppers_[i].state + row * steppers_[i].state_stride + at, width);
    }
  }
}

void Stream::run(const float* x, Index steps, float* y, float* state) {
  const FlushDenormals flush;
  // The padding too, where a NaN in an earlier frame may have left its mark.
  for (const Stepper& stepper : steppers_)
    std::fill_n(stepper.state, rows * stepper.state_stride, 0.0f);
  for_states(state, [](float* theirs, float* ours, Index n) { std::copy_n(theirs, n, ours); });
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
  for_states(state, [](float* theirs, float* ours, Index n) { std::copy_n(ours, n, theirs); });
}

}  // namespace rondel
