// Running tasks on a team, with denormals flushed to zero.
#pragma once

#include <initializer_list>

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

// Waking a worker, and the operands' trip to its cache, take as long as this many multiply-adds.
constexpr Index kWorkPerThread = 1 << 19;

RONDEL_INLINE Index parts_for(Team team, Index count, Index work) {
  return team.size == 1 ? 1 : least(least(team.size, count), work / kWorkPerThread);
}

// Cuts [0, count) into as many ranges as `work` multiply-adds are worth threads, and calls
// task(begin, end) for each.
template <class Task>
RONDEL_INLINE void for_ranges(Team team, Index count, Index work, const Task& task) {
  const Index parts = parts_for(team, count, work);
  if (parts <= 1) return task(Index{0}, count);
  for_each(team, parts, [&](Index i) { task(count * i / parts, count * (i + 1) / parts); });
}

// Calls task(i) for each i in [0, count), whose results must not depend on who runs them. A thread
// takes the same range at every call, which keeps its data in its cache, and then helps the next
// thread: cores that others share are never equally fast.
template <class Task>
RONDEL_INLINE void for_items(Team team, Index count, Index work, bool backwards, const Task& task) {
  constexpr Index kMostParts = 256;
  const Index parts = least(parts_for(team, count, work), kMostParts);
  if (parts <= 1) {
    for (Index i = 0; i < count; ++i) task(backwards ? count - 1 - i : i);
    return;
  }
  struct alignas(64) {
    Index taken;
  } ranges[kMostParts];
  for (Index part = 0; part < parts; ++part) ranges[part].taken = 0;
  for_each(team, parts, [&](Index own) {
    for (const Index part : {own, (own + 1) % parts}) {
      const Index begin = count * part / parts, end = count * (part + 1) / parts;
      for (Index i;
           (i = __atomic_fetch_add(&ranges[part].taken, 1, __ATOMIC_RELAXED)) < end - begin;)
        task(backwards ? end - 1 - i : begin + i);
    }
  });
}

}  // namespace rondel
