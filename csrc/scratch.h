// Working memory for one call.
#pragma once

#include "layer.h"

namespace rondel {

// Hands out uninitialised, cache-line aligned memory that lives as long as this object.
// A thread keeps its last block for its next call, as faulting in fresh pages can cost
// as much as the arithmetic done on them.
class Scratch {
 public:
  // What outlives a call takes only the memory that it asks for, and none that calls reuse.
  enum Kind { kForACall, kLasting };

  explicit Scratch(Kind kind = kForACall) : kind_(kind) {}
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  void* bytes(Index size);
  float* floats(Index count);
  float* zeros(Index count);

  template <class T>
  RONDEL_INLINE T* array(Index count) {
    return static_cast<T*>(bytes(count * static_cast<Index>(sizeof(T))));
  }

  struct Block;

 private:
  const Kind kind_;
  Block* block_ = nullptr;
  Index used_ = 0, total_ = 0;
};

// Memory for what forward keeps for backward, where that is so large that the allocator would hand
// it back to the system after every step. Any thread may return it.
void* lend(Index bytes);
void take_back(void* data) noexcept;

// For tests: fill fresh scratch floats with NaN, so that reading an unwritten one shows.
void poison_scratch(bool on);

// Asks the system for huge pages under a large buffer that is about to be written.
void advise_huge_pages(void* data, Index bytes);

}  // namespace rondel
