// A stack of layers that runs a few frames at a time and carries its state.
#pragma once

#include <vector>

#include "plan.h"

namespace rondel {

enum class Skip { none, add, concat };

// Packs the weights and claims all its memory when it is made; running allocates nothing.
class Stream {
 public:
  Stream(const Kernels& kernels, const std::vector<Layout>& layouts,
         const std::vector<Parameters>& parameters, Skip skip, Index rows);

  // x is [steps, rows, input], and y [steps, rows, output].
  void run(const float* x, Index steps, float* y);
  // The state is [layers, rows, ...].
  void get_state(State to) const;
  void set_state(State from);

  const Index rows, layers, input;
  Index output;
  const Layout& layout() const { return calls_[0].layout; }

 private:
  template <class Visit>
  void for_states(State state, const Visit& visit) const;

  const Skip skip_;
  Scratch scratch_;
  Index chunk_;
  Index turn_ = 0;
  std::vector<Call> calls_;
  std::vector<Stepper> steppers_;
  float* buffers_[2];  // the outputs of one layer and of the next
};

}  // namespace rondel
