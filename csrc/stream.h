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

  // x is [steps, rows, input], and y [steps, rows, output], for any rows up to `most_rows`. `state`
  // is read and then updated: for each row, the parts of each layer's in turn.
  void run(const float* x, Index steps, Index rows, float* y, float* state);

  const Index most_rows, layers, input;
  Index output = 0, state_size = 0;

 private:
  template <class Visit>
  void for_states(float* state, Index rows, const Visit& visit) const;

  const Skip skip_;
  Scratch scratch_{Scratch::kLasting};
  Index chunk_;
  Index turn_ = 0;
  Sequence x_;  // of the layer that is running
  std::vector<Call> calls_;
  std::vector<Stepper> steppers_;
  std::vector<Lane*> lanes_;
  float* buffers_[2];  // the outputs of one layer and of the next
};

}  // namespace rondel
