// The forward pass through time, for any cell.
#pragma once

#include <new>

#include "cells.h"
#include "lane.h"

namespace rondel::RONDEL_ISA {

// The pointwise part of one gate of one unit takes as long as this many multiply-adds.
constexpr Index kPointwiseWork = 24;

// One direction's parameters, ready for forward.
struct Weights {
  Weights(const Layout& l, const Parameters& p, bool pack, Team team, Scratch& scratch)
      : vectors(l, p, scratch), input(l.input_weight(p), pack, team, scratch) {
    for (int s = 0; s < l.stages; ++s) stage[s] = Linear(l.stage_weight(p, s), pack, team, scratch);
  }

  Vectors vectors;
  Linear input, stage[2];
};

// Takes one lane forward, a chunk of steps at a time: the chunk's input product first, as one
// large product, then its steps.
template <class C>
class Forward {
 public:
  Forward(const Call& call, const Plan& plan, const Lane& lane, const Weights& weights,
          Scratch& scratch)
      : state(matrix(scratch, lane.count, call.layout.state)),
        call_(call),
        lane_(lane),
        weights_(weights),
        team_(plan.within),
        masks_(read_masks(call, lane, scratch)),
        input_(matrix(scratch, lane.frames(0, plan.chunk), call.layout.input)),
        x_(matrix(scratch, lane.frames(0, plan.chunk), call.layout.width)),
        operands_(matrix(scratch, lane.count, call.layout.operands)),
        z_(matrix(scratch, lane.count, call.layout.products)) {}

  // Runs the steps [first, last). record(i, step) is where the lane's row i keeps that step's
  // record. Outputs go to y, unless its data is null. `turn` reverses the order in which the
  // weights are read, so that a stream's step starts with those that the last one left cached.
  template <class Records>
  void run(Index first, Index last, Sequence y, const Records& record, Index turn = 0) {
    const Layout& l = call_.layout;
    const Vectors& v = weights_.vectors;
    const auto input_product = [&] {
      gather_input(call_, lane_, first, last, input_);
      weights_.input(team_, input_, lane_.frames(first, last), l.normed ? nullptr : v.bias_x, x_,
                     turn);
    };
    if (!turn) input_product();

    for (Index step = first, frame = 0, rows; step < last; ++step, frame += rows) {
      if ((rows = lane_.running(step)) == 0) break;
      const auto view = [&](Index i) {
        return Step{l.H,      l.R,          l.normed ? &v.c : nullptr, x_[frame + i], z_[i],
                    state[i], operands_[i], record(i, step) + l.state, l.projected};
      };
      const auto emit = [&](Index i) {
        const Row& row = lane_.rows[i];
        if (y.data) copy_out(y.at(lane_.time(row, step), row.index), state[i], l.output);
      };

      for (Index i = 0; i < rows; ++i) enter(i, step, record(i, step));
      weights_.stage[0](team_, operands_, rows, l.normed ? nullptr : v.bias_z, z_,
                        (step + turn) % 2);
      if (turn && step == first) input_product();
      for_ranges(team_, rows, rows * l.width * kPointwiseWork, [&](Index begin, Index end) {
        for (Index i = begin; i < end; ++i) {
          if (l.normed) normalise(x_[frame + i], z_[i], record(i, step) + l.normed_at);
          C::first(view(i));
          if (l.stages == 1) emit(i);
        }
      });
      if (l.stages == 1) continue;
      weights_.stage[1](team_, operands_.from(0, l.R), rows, v.bias_z + l.second,
                        z_.from(0, l.second), (step + turn) % 2);
      for (Index i = 0; i < rows; ++i) {
        C::second(view(i));
        emit(i);
      }
    }
  }

  const Matrix state;

 private:
  // Resets the row if asked, records its state, and sets the first stage's operand.
  RONDEL_INLINE void enter(Index i, Index step, float* record) {
    const Index R = call_.layout.R, size = call_.layout.state;
    float *h = state[i], *operand = operands_[i];
    const float* mask = masks_[i];
    if (lane_.resets(call_, lane_.rows[i], step)) clear(h, size);
    for (Index j = 0; j < R; j += kLanes) store(operand + j, load(h + j) * load(mask + j));
    if (call_.saved) copy_out(record, h, size);
  }

  void normalise(float* x, float* z, float* kept) const {
    const Index width = call_.layout.width;
    kept[2 * width] = weights_.vectors.x.forward(x, kept, x);
    kept[2 * width + 1] = weights_.vectors.z.forward(z, kept + width, z);
  }

  const Call& call_;
  const Lane& lane_;
  const Weights& weights_;
  const Team team_;
  const Matrix masks_, input_, x_, operands_, z_;
};

// An array in scratch memory whose i-th element is make(i).
template <class Make>
auto* build(Scratch& scratch, Index count, const Make& make) {
  using T = decltype(make(0));
  T* array = scratch.array<T>(count);
  for (Index i = 0; i < count; ++i) new (array + i) T(make(i));
  return array;
}

template <class C>
Forward<C>* forward_lanes(const Call& call, const Plan& plan, Scratch& scratch) {
  const Weights* weights = build(scratch, call.directions, [&](Index d) {
    return Weights(call.layout, call.parameters[d], plan.pack, call.team, scratch);
  });
  return build(scratch, plan.count, [&](Index i) {
    return Forward<C>(call, plan, plan.lanes[i], weights[plan.lanes[i].direction], scratch);
  });
}

// Records that nobody keeps are overwritten by the next step or, where a row is done with
// its record before the next row starts, by that row.
inline Matrix unkept_records(const Layout& l, const Plan& plan, const Lane& lane,
                             Scratch& scratch) {
  const bool shared = l.stages == 1 && plan.within.size == 1;
  const Matrix rows = matrix(scratch, shared ? 1 : lane.count, l.record);
  return {rows.data, shared ? 0 : rows.stride};
}

template <class C>
void forward(const Call& call, State initial, Sequence y, State final) {
  const Layout& l = call.layout;
  Scratch scratch;
  const Plan plan(call, scratch);
  Forward<C>* passes = forward_lanes<C>(call, plan, scratch);
  const bool keep = call.saved && !call.recompute;
  const Matrix* unkept = build(scratch, keep ? 0 : plan.count, [&](Index i) {
    return unkept_records(l, plan, plan.lanes[i], scratch);
  });

  for_each(plan.across, plan.count, [&](Index index) {
    const Lane& lane = plan.lanes[index];
    Forward<C>& pass = passes[index];
    const Sequence out{y.data + lane.direction * l.output, y.step, y.row, 1, y.starts};
    const auto record = [&](Index i, Index step) {
      return keep ? saved_record(call, lane, lane.rows[i], step) : unkept[index][i];
    };
    read_state(call, lane, initial, pass.state);
    const Index stride = call.recompute ? kCheckpointSteps : plan.chunk;
    for (Index step = 0; step < plan.steps; step += stride) {
      for (Index i = 0, rows = call.recompute ? lane.running(step) : 0; i < rows; ++i)
        copy_out(checkpoint(call, lane, lane.rows[i], step), pass.state[i], l.state);
      pass.run(step, least(step + stride, plan.steps), out, record);
    }
    write_state(call, lane, pass.state, final);
    clear_padding(call, lane, out, l.output);
  });
}

template <class C>
Stepper stepper(const Call& call, const Plan& plan, Scratch& scratch) {
  Forward<C>* pass = forward_lanes<C>(call, plan, scratch);
  const Matrix records = unkept_records(call.layout, plan, plan.lanes[0], scratch);
  clear(pass->state.data, call.rows * pass->state.stride);
  const auto run = [](const Stepper& self, Index steps, Sequence y, Index turn) {
    const auto record = [&](Index i, Index) { return self.records + i * self.record_stride; };
    static_cast<Forward<C>*>(self.pass)->run(0, steps, y, record, turn);
  };
  return {run, pass, pass->state.data, records.data, pass->state.stride, records.stride};
}

}  // namespace rondel::RONDEL_ISA
