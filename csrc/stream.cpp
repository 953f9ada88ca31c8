#include "stream.h"

#include <algorithm>

#include "threads.h"

namespace rondel {

constexpr Index kStreamFrames = 96;  // whose input products are computed at once

Stream::Stream(const Kernels& kernels, const std::vector<Layout>& layouts,
               const std::vector<Parameters>& parameters, Skip skip, Index rows)
    : rows(rows),
      layers(layouts.size()),
      input(layouts[0].input),
      output(layouts[0].output * (skip == Skip::concat ? layers : 1)),
      skip_(skip),
      chunk_(ceil_div(kStreamFrames, rows)) {
  calls_.reserve(layers);
  for (Index i = 0; i < layers; ++i) {
    calls_.push_back({layouts[i], 1, chunk_, rows, {parameters[i]}});
    Plan* plan = new (scratch_.array<Plan>(1)) Plan(calls_[i], scratch_);
    plan->pack = true;
    plan->chunk = chunk_;
    steppers_.push_back(kernels.stepper(calls_[i], *plan, scratch_));
  }
  for (float*& buffer : buffers_) buffer = scratch_.floats(chunk_ * rows * output);
}

void Stream::run(const float* x, Index steps, float* y) {
  const FlushDenormals flush;
  for (Index first = 0; first < steps; first += chunk_) {
    const Index count = least(chunk_, steps - first);
    float* in = const_cast<float*>(x) + first * rows * input;
    for (Index i = 0; i < layers; ++i) {
      const Layout& l = calls_[i].layout;
      const Index kept = i && skip_ == Skip::concat ? l.input : 0, width = kept + l.output;
      float* out = i + 1 == layers ? y + first * rows * output : buffers_[i % 2];
      calls_[i].x = {in, rows * l.input, l.input, 1, nullptr};
      steppers_[i].run(steppers_[i], count, {out + kept, rows * width, width, 1, nullptr}, turn_);
      for (Index frame = 0; kept && frame < count * rows; ++frame)
        std::copy_n(in + frame * kept, kept, out + frame * width);
      if (i && skip_ == Skip::add)
        for (Index j = 0; j < count * rows * width; ++j) out[j] += in[j];
      in = out;
    }
    turn_ ^= count & 1;
  }
}

// Calls visit(the caller's floats, the stream's own, how many) for each part of the state.
template <class Visit>
void Stream::for_states(State state, const Visit& visit) const {
  const Layout& l = layout();
  for (Index slot = 0; slot < layers * rows; ++slot) {
    const Stepper& stepper = steppers_[slot / rows];
    float* own = stepper.state + slot % rows * stepper.state_stride;
    visit(state.h + slot * l.output, own, l.output);
    if (l.cell == Cell::lstm) visit(state.c + slot * l.hidden, own + l.R, l.hidden);
  }
}

void Stream::get_state(State to) const {
  for_states(to, [](float* theirs, float* own, Index n) { std::copy_n(own, n, theirs); });
}

void Stream::set_state(State from) {
  // The padding too, where a NaN in an earlier frame may have left its mark.
  for (const Stepper& stepper : steppers_)
    std::fill_n(stepper.state, rows * stepper.state_stride, 0.0f);
  for_states(from, [](float* theirs, float* own, Index n) { std::copy_n(theirs, n, own); });
}

}  // namespace rondel
