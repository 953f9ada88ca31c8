// A stack of layers that runs a few frames at a time.
#pragma once

#include <vector>

#include "plan.h"

namespace rondel {

enum class Skip { none, add, concat };

// Claims all its working memory when it is made; running allocates nothing.
class Stream {
 public:
  // Each layer's call has its rows and its packed weights, one input and one output.
  Stream(const Kernels& kernels, const std::vector<Call>& layers, Skip skip);

  // x is [steps, rows, input], and y [steps, rows, output]. `state` is read and then updated. Each
  // of its parts is [layers, rows, its width]; a layer whose own is narrower has a row's first
  // floats.
  void run(const float* x, Index steps, float* y, float* state);

  const Index rows, layers, input;
  Index output = 0, state_size = 0;
  std::vector<Index> state_widths;

 private:
  template <class Visit>
  void for_states(float* state, const Visit& visit) const;

  const Skip skip_;
  Scratch scratch_{Scratch::kLasting};
  Index chunk_;
  Index turn_ = 0;
  Sequence x_;  // of the layer that is running
  std::vector<Call> calls_;
  std::vector<Stepper> steppers_;
  float* buffers_[2];  // the outputs of one layer and of the next
};

}  // namespace rondel
