// Backpropagation through time, for any cell.
#pragma once

#include "forward.h"

namespace rondel::RONDEL_ISA {

// Per frame of the current chunk: each product's operand and the gradient of its result.
// Lanes fill their own frames; the weight gradients are then products over all of them.
struct Chunk {
  Matrix input, operands, d_x, d_z;

  Chunk from(Index frame) const {
    return {input.from(frame), operands.from(frame), d_x.from(frame), d_z.from(frame)};
  }
};

// What one direction's lanes share.
template <class C>
struct Direction {
  Direction(const Call& call, const Plan& plan, const Gradients& g, Index d, Scratch& scratch)
      : vectors(call.layout, call.parameters[d], scratch) {
    const Layout& l = call.layout;
    const Parameters& p = call.parameters[d];
    if (g.x[d].data) input = LinearBack(l.input_weight(p), plan.pack, call.team, scratch);
    for (int s = 0; s < l.stages; ++s)
      stage[s] = LinearBack(l.stage_weight(p, s), plan.pack, call.team, scratch);
    Index frames = 0;
    for (Index i = 0; i < plan.groups; ++i) frames += plan.lanes[i].frames(0, plan.chunk);
    chunk.input = matrix(scratch, frames, l.input);
    chunk.operands = matrix(scratch, frames, l.operands);
    chunk.d_z = matrix(scratch, frames, l.products);
    chunk.d_x = C::kSumsProducts && !l.normed ? chunk.d_z : matrix(scratch, frames, l.width);
  }

  Vectors vectors;
  LinearBack input, stage[2];
  Chunk chunk;
};

// The gradients of the vector parameters, which each lane sums over its own frames.
enum Sum { kBiasX, kBiasZ, kGainX, kGainZ, kGainC, kBiasC, kSums };

// Takes one lane backward, a chunk of steps at a time.
template <class C>
class Backward {
 public:
  Backward(const Call& call, const Plan& plan, const Gradients& g, const Lane& lane,
           const Direction<C>& direction, Forward<C>* replay, Scratch& scratch)
      : d_state(matrix(scratch, lane.count, call.layout.state)),
        sums{scratch.zeros(kSums * call.layout.width), call.layout.width},
        call_(call),
        gradients_(g),
        lane_(lane),
        direction_(direction),
        team_(plan.within),
        replay_(replay),
        masks_(read_masks(call, lane, scratch)),
        d_operands_(matrix(scratch, lane.count, call.layout.operands)),
        d_input_(matrix(scratch, lane.frames(0, plan.chunk), call.layout.input)),
        replayed_(matrix(scratch, replay ? lane.count : 0, plan.chunk * call.layout.record)),
        spare_(scratch.floats(2 * call.layout.H)) {}

  // Runs the steps [first, last) in reverse, and fills the lane's frames of `chunk`.
  void run(Index first, Index last, const Chunk& chunk) {
    const Layout& l = call_.layout;
    const Index frames = lane_.frames(first, last);
    const auto record = [&](Index i, Index step) {
      return replay_ ? replayed_[i] + (step - first) * l.record
                     : saved_record(call_, lane_, lane_.rows[i], step);
    };
    if (replay_) {
      for (Index i = 0, rows = lane_.running(first); i < rows; ++i)
        copy_out(replay_->state[i], checkpoint(call_, lane_, lane_.rows[i], first), l.state);
      replay_->run(first, last, Sequence{}, record);
    }

    for (Index step = last - 1, frame = frames; step >= first; --step) {
      const Index rows = lane_.running(step);
      if (rows == 0) continue;
      const Chunk now = chunk.from(frame -= rows);
      const auto view = [&](Index i) {
        const float* kept = record(i, step);
        return StepBack{l.H,
                        l.R,
                        l.normed ? &direction_.vectors.c : nullptr,
                        kept,
                        kept + l.state,
                        masks_[i],
                        now.operands[i],
                        d_state[i],
                        d_operands_[i],
                        now.d_x[i],
                        now.d_z[i],
                        spare_,
                        sums[kGainC],
                        sums[kBiasC],
                        l.projected};
      };
      if (l.stages == 2) {
        for (Index i = 0; i < rows; ++i) {
          enter(i, step, record(i, step), now.operands[i]);
          C::second_back(view(i));
        }
        direction_.stage[1](team_, now.d_z.from(0, l.second), rows, d_operands_.from(0, l.R),
                            step % 2);
      }
      for (Index i = 0; i < rows; ++i) {
        if (l.stages == 1) enter(i, step, record(i, step), now.operands[i]);
        if (step > first) prefetch(record(i, step - 1), l.record);
        C::first_back(view(i));
        through_vectors(now.d_x[i], now.d_z[i], record(i, step) + l.normed_at);
      }
      direction_.stage[0](team_, now.d_z, rows, d_operands_, step % 2);
      for (Index i = 0; i < rows; ++i) leave(i, step);
    }

    if (gradients_.parameters[lane_.direction].weight_ih)
      gather_input(call_, lane_, first, last, chunk.input);
    if (const Sequence dx = gradients_.x[lane_.direction]; dx.data) {
      direction_.input(team_, chunk.d_x, frames, d_input_);
      for_frames(lane_, first, last, [&](Index frame, Index t, Index n) {
        copy_out(dx.at(t, n), d_input_[frame], l.input);
      });
    }
  }

  const Matrix d_state, sums;

 private:
  // Adds the gradient from above to the one from the next step, and restores the first operand.
  RONDEL_INLINE void enter(Index i, Index step, const float* h, float* operand) {
    const Index R = call_.layout.R, n = call_.layout.output, unit = gradients_.y.unit;
    const Row& row = lane_.rows[i];
    const float* dy =
        gradients_.y.at(lane_.time(row, step), row.index) + lane_.direction * n * unit;
    const float* mask = masks_[i];
    float *dh = d_state[i], *above = d_operands_[i];
    copy_in(above, dy, n, unit);
    if (step > 0 && unit == 1)
      prefetch(gradients_.y.at(lane_.time(row, step - 1), row.index) + lane_.direction * n, n);
    for (Index j = 0; j < R; j += kLanes) {
      add_to(dh + j, load(above + j));
      store(operand + j, load(h + j) * load(mask + j));
    }
  }

  // From the gradients of the gates' inputs, past biases and layer norms, to the products'.
  RONDEL_INLINE void through_vectors(float* d_x, float* d_z, const float* kept) {
    const Index width = call_.layout.width;
    float *bias_x = sums[kBiasX], *bias_z = sums[kBiasZ];
    for (Index j = 0; j < width; j += kLanes) {
      add_to(bias_x + j, load(d_x + j));
      if (!C::kSumsProducts) add_to(bias_z + j, load(d_z + j));
    }
    if (!call_.layout.normed) return;
    const Vectors& v = direction_.vectors;
    v.z.backward(C::kSumsProducts ? d_x : d_z, kept + width, kept[2 * width + 1], sums[kGainZ],
                 d_z);
    v.x.backward(d_x, kept, kept[2 * width], sums[kGainX], d_x);
  }

  // Completes the gradient of the state before the step. None crosses a reset.
  RONDEL_INLINE void leave(Index i, Index step) {
    const Index R = call_.layout.R;
    const float *d = d_operands_[i], *mask = masks_[i];
    float* dh = d_state[i];
    for (Index j = 0; j < R; j += kLanes) add_to(dh + j, load(d + j) * load(mask + j));
    if (lane_.resets(call_, lane_.rows[i], step)) clear(dh, call_.layout.state);
  }

  const Call& call_;
  const Gradients& gradients_;
  const Lane& lane_;
  const Direction<C>& direction_;
  const Team team_;
  Forward<C>* const replay_;  // with `recompute`
  const Matrix masks_, d_operands_, d_input_, replayed_;
  float* const spare_;
};

// Moves a lane's sums into the gradients of the vector parameters. Doing so after every chunk
// keeps the rounding error of a long sequence small.
template <class C>
void collect_sums(const Layout& l, Matrix sums, const Parameters& to, bool fresh) {
  const auto collect = [&](float* gradient, Sum from, Index gates) {
    for (Index g = 0; gradient && g < gates; ++g) {
      for (Index j = 0; j < l.hidden; j += kLanes) {
        float* p = gradient + g * l.hidden + j;
        const Vec before = fresh ? Vec{} : load_up_to(p, l.hidden - j);
        store_up_to(p, before + load(sums[from] + g * l.H + j), l.hidden - j);
      }
    }
  };
  collect(to.bias_ih, kBiasX, l.gates);
  collect(to.bias_hh, C::kSumsProducts ? kBiasX : kBiasZ, l.gates);
  collect(to.norm_ih, kGainX, l.gates);
  collect(to.norm_hh, kGainZ, l.gates);
  collect(to.norm_c, kGainC, 1);
  collect(to.norm_c_bias, kBiasC, 1);
  clear(sums.data, (l.normed ? kSums : kGainX) * sums.stride);
}

// A chunk's contribution to a direction's weight gradients.
inline void weight_gradients(Team team, const Layout& l, const Chunk& chunk, Index frames,
                             const Parameters& to, bool fresh) {
  weight_gradient(team, l.input_weight(to), chunk.d_x, chunk.input, frames, fresh);
  for (int s = 0; s < l.stages; ++s)
    weight_gradient(team, l.stage_weight(to, s), chunk.d_z.from(0, s * l.second),
                    chunk.operands.from(0, s * l.R), frames, fresh);
}

// Calls visit(member, size) for each parameter.
template <class Visit>
void for_parameters(const Layout& l, const Visit& visit) {
  using P = Parameters;
  const Index rows = l.gates * l.hidden;
  visit(&P::weight_ih, rows * l.input);
  visit(&P::weight_hh, rows * l.output);
  visit(&P::weight_hr, l.output * l.hidden);
  for (auto own : {&P::bias_ih, &P::bias_hh, &P::norm_ih, &P::norm_hh}) visit(own, rows);
  for (auto own : {&P::norm_c, &P::norm_c_bias}) visit(own, l.hidden);
}

template <class C>
void backward(const Call& call, const Gradients& g) {
  const Layout& l = call.layout;
  Scratch scratch;
  const Plan plan(call, scratch);
  const Direction<C>* directions = build(
      scratch, call.directions, [&](Index d) { return Direction<C>(call, plan, g, d, scratch); });
  Forward<C>* replays = call.recompute ? forward_lanes<C>(call, plan, scratch) : nullptr;
  Backward<C>* passes = build(scratch, plan.count, [&](Index i) {
    const Lane& lane = plan.lanes[i];
    return Backward<C>(call, plan, g, lane, directions[lane.direction],
                       replays ? replays + i : nullptr, scratch);
  });

  // A call without frames still makes one round, which passes the state's gradient through.
  const Index last_chunk = most(ceil_div(plan.steps, plan.chunk) - 1, 0);
  // The frames of a chunk in the lanes [begin, end).
  const auto frames = [&](Index index, Index begin, Index end) {
    Index total = 0;
    for (Index i = begin; i < end; ++i)
      total += plan.lanes[i].frames(index * plan.chunk, (index + 1) * plan.chunk);
    return total;
  };
  const auto run = [&](Index i, Index index, const Chunk& chunk) {
    const Lane& lane = plan.lanes[i];
    if (index == last_chunk) read_state(call, lane, g.final, passes[i].d_state);
    passes[i].run(index * plan.chunk, least((index + 1) * plan.chunk, plan.steps), chunk);
    if (index > 0) return;
    write_state(call, lane, passes[i].d_state, g.initial);
    clear_padding(call, lane, g.x[lane.direction], l.input);
  };
  const auto share = [&](Index i, Index index) {
    return directions[i / plan.groups].chunk.from(frames(index, 0, i % plan.groups));
  };

  if (!plan.apart) {
    for (Index index = last_chunk; index >= 0; --index) {
      const bool fresh = index == last_chunk;
      for_each(plan.across, plan.count, [&](Index i) { run(i, index, share(i, index)); });
      for (Index d = 0; d < call.directions; ++d)
        weight_gradients(call.team, l, directions[d].chunk, frames(index, 0, plan.groups),
                         g.parameters[d], fresh);
      for (Index i = 0; i < plan.count; ++i)
        collect_sums<C>(l, passes[i].sums, g.parameters[i / plan.groups],
                        fresh && i % plan.groups == 0);
    }
    return;
  }

  const Parameters* sums = build(scratch, plan.count, [&](Index i) {
    Parameters own = g.parameters[i / plan.groups];
    for_parameters(l, [&](auto member, Index size) {
      if (i % plan.groups && own.*member) own.*member = scratch.floats(size);
    });
    return own;
  });
  for_each(plan.across, plan.count, [&](Index i) {
    const Chunk chunk = share(i, 0);
    for (Index index = last_chunk; index >= 0; --index) {
      run(i, index, chunk);
      weight_gradients(Team{}, l, chunk, frames(index, i, i + 1), sums[i], index == last_chunk);
      collect_sums<C>(l, passes[i].sums, sums[i], index == last_chunk);
    }
  });
  for_parameters(l, [&](auto member, Index size) {
    if (plan.groups == 1) return;
    for_ranges(call.team, size, 32 * size * plan.count, [&](Index begin, Index end) {
      for (Index i = 0; i < plan.count; ++i) {
        float *to = g.parameters[i / plan.groups].*member, *from = sums[i].*member;
        if (to == from) continue;
        for (Index j = begin; j < end; ++j) to[j] += from[j];
      }
    });
  });
}

}  // namespace rondel::RONDEL_ISA
