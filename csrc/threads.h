// Running tasks on a team, with denormals flushed to zero.
#pragma once

#include "layer.h"

namespace rondel {

// Treats denormal floats as zero while it lives, then restores the thread's own mode.
// Gradients that fade over many steps would otherwise slow some processors a hundredfold.
class FlushDenormals {
 public:
  FlushDenormals();
  ~FlushDenormals();

 private:
  std::uint64_t mode_;
};

void run_tasks(Team team, Index count, void (*task)(Index, const void*), const void* context);

// Calls task(0) ... task(count - 1). Tasks never wait for each other, so it does not matter
// how many workers the runtime really supplies. They must not throw or allocate scratch.
template <class Task>
RONDEL_INLINE void for_each(Team team, Index count, const Task& task) {
  if (team.size == 1 || count == 1) {
    for (Index i = 0; i < count; ++i) task(i);
    return;
  }
  run_tasks(team, count, [](Index i, const void* f) { (*static_cast<const Task*>(f))(i); }, &task);
}

// Waking a worker takes about as long as this many multiply-adds.
constexpr Index kWorkPerThread = 1 << 17;

// Cuts [0, count) into as many ranges as `work` multiply-adds are worth threads, and calls
// task(begin, end) for each.
template <class Task>
RONDEL_INLINE void for_ranges(Team team, Index count, Index work, const Task& task) {
  const Index parts = team.size == 1 ? 1 : least(least(team.size, count), work / kWorkPerThread);
  if (parts <= 1) return task(Index{0}, count);
  for_each(team, parts, [&](Index i) { task(count * i / parts, count * (i + 1) / parts); });
}

}  // namespace rondel
