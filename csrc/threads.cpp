#include "threads.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace rondel {
namespace {

#if defined(__x86_64__)
constexpr std::uint64_t kFlush = 0x8040;  // MXCSR: flush to zero, denormals are zero
std::uint64_t get_mode() { return _mm_getcsr(); }
void set_mode(std::uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
constexpr std::uint64_t kFlush = 1 << 24;  // FPCR.FZ
std::uint64_t get_mode() {
  std::uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_mode(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
#error "rondel's kernels are written for x86-64 and 64-bit Arm"
#endif

thread_local std::uint64_t own_mode;  // the thread's, while a FlushDenormals lives

}  // namespace

FlushDenormals::FlushDenormals() : mode_(own_mode = get_mode()) { set_mode(mode_ | kFlush); }
FlushDenormals::~FlushDenormals() { set_mode(mode_); }

void run_tasks(Team team, Index count, void (*task)(Index, const void*), const void* context) {
  struct Job {
    void (*task)(Index, const void*);
    const void* context;
  } job{task, context};
  const auto worker = [](Index begin, Index end, void* pointer) {
    const FlushDenormals flush;
    const Job& job = *static_cast<Job*>(pointer);
    for (Index i = begin; i < end; ++i) job.task(i, job.context);
  };
  // A worker that the runtime starts now inherits this thread's mode, and keeps it for life.
  const std::uint64_t flushing = get_mode();
  set_mode(own_mode);
  team.parallel_for(0, count, 1, worker, &job);
  set_mode(flushing);
}

}  // namespace rondel
