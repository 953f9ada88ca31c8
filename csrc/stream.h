// A stack of layers that runs a few frames at a time and carries its state.
#pragma once

#include <vector>

#include "plan.h"

namespace rondel {

enum class Skip { none, add, concat };

// Packs the weights and claims all its memory when it is made; running allocates nothing.
class Stream {
 public:
  // Each layer has one input and one output. The layouts must outlive the stream.
  Stream(const Kernels& kernels, const std::vector<const Layout*>& layouts,
         const std::vector<Arrays>& parameters, Skip skip, Index rows);

  // x is [steps, rows, input], and y [steps, rows, output].
  void run(const float* x, Index steps, float* y);
  // Each part of the state is [layers, rows, its width]. A layer whose own is narrower has the
  // first floats of a row.
  void get_state(Arrays to) const;
  void set_state(Arrays from);

  const Index rows, layers, input;
  Index output = 0;
  std::vector<Index> state_widths;

 private:
  template <class Visit>
  void for_states(Arrays state, const Visit& visit) const;

  const Skip skip_;
  Scratch scratch_;
  Index chunk_;
  Index turn_ = 0;
  Sequence x_;  // of the layer that is running
  std::vector<Call> calls_;
  std::vector<Stepper> steppers_;
  float* buffers_[2];  // the outputs of one layer and of the next
};

}  // namespace rondel
