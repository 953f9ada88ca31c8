// Moving a lane's frames and states between the caller's arrays and padded rows.
#pragma once

#include "../plan.h"
#include "linear.h"

namespace rondel::RONDEL_ISA {

// Calls visit(frame, t, n) for the lane's frames of the steps [first, last), step by step.
template <class Visit>
RONDEL_INLINE void for_frames(const Lane& lane, Index first, Index last, const Visit& visit) {
  for (Index step = first, frame = 0; step < last; ++step)
    for (Index i = 0, rows = lane.running(step); i < rows; ++i)
      visit(frame++, lane.time(lane.rows[i], step), lane.rows[i].index);
}

// Zeroes `n` floats of each frame past the end of the lane's rows.
inline void clear_padding(const Call& call, const Lane& lane, Sequence sequence, Index n) {
  if (!sequence.data || sequence.starts) return;
  for (Index i = 0; i < lane.count; ++i)
    for (Index t = lane.rows[i].length; t < call.steps; ++t)
      clear(sequence.at(t, lane.rows[i].index), n);
}

// Absent arrays read as zeros, and are not written.
inline void read_carried(const Call& call, const Lane& lane, const std::vector<Part>& parts,
                         Arrays from, Matrix to) {
  for (std::size_t k = 0; k < parts.size(); ++k) {
    const auto [at, width] = parts[k];
    for (Index i = 0; i < lane.count; ++i) {
      if (from[k])
        copy_in(to[i] + at, from[k] + lane.slot(call, lane.rows[i]) * width, width);
      else
        clear(to[i] + at, padded(width));
    }
  }
}

inline void write_carried(const Call& call, const Lane& lane, const std::vector<Part>& parts,
                          Matrix from, Arrays to) {
  for (std::size_t k = 0; k < parts.size(); ++k) {
    const auto [at, width] = parts[k];
    for (Index i = 0; to[k] && i < lane.count; ++i)
      copy_out(to[k] + lane.slot(call, lane.rows[i]) * width, from[i] + at, width);
  }
}

// Resets the state of the lane's row i, if that is asked for before `step`.
RONDEL_INLINE void reset_state(const Call& call, const Lane& lane, Index i, Index step, float* row) {
  if (!lane.resets(call, lane.rows[i], step)) return;
  const Layout& l = call.layout;
  l.restart ? copy_out(row, row + l.restart, l.state) : clear(row, l.state);
}

// No gradient crosses a reset: it goes to the state that the reset restored.
RONDEL_INLINE void reset_gradient(const Call& call, const Lane& lane, Index i, Index step, float* row) {
  if (!lane.resets(call, lane.rows[i], step)) return;
  const Layout& l = call.layout;
  for (Index j = 0; l.restart_back && j < l.state; j += kLanes)
    add_to(row + l.restart_back + j, load(row + j));
  clear(row, l.state);
}

}  // namespace rondel::RONDEL_ISA
