// Compiled once for each instruction set, with RONDEL_ISA naming its namespace.
#include "backward.h"
#include "softmax.h"

namespace rondel::RONDEL_ISA {

extern const Kernels kernels;

const Kernels kernels = {
    .forward =
        [](const Call& call, State initial, Sequence y, State final) {
          with_cell(call.layout.cell, [&]<class C>(C) { forward<C>(call, initial, y, final); });
        },
    .backward =
        [](const Call& call, const Gradients& gradients) {
          with_cell(call.layout.cell, [&]<class C>(C) { backward<C>(call, gradients); });
        },
    .stepper =
        [](const Call& call, const Plan& plan, Scratch& scratch) {
          Stepper made;
          with_cell(call.layout.cell, [&]<class C>(C) { made = stepper<C>(call, plan, scratch); });
          return made;
        },
    .cross_entropy = cross_entropy,
};

}  // namespace rondel::RONDEL_ISA
