#include "scratch.h"

#include <algorithm>
#include <atomic>
#include <limits>
#include <new>
#include <utility>

#ifdef __linux__
#include <sys/mman.h>
#endif

// AddressSanitizer is told which bytes of a block are handed out, with a gap after each array.
#ifdef RONDEL_SANITIZE
#include <sanitizer/asan_interface.h>
constexpr rondel::Index kGap = 64;
#else
#define ASAN_POISON_MEMORY_REGION(data, size)
#define ASAN_UNPOISON_MEMORY_REGION(data, size)
constexpr rondel::Index kGap = 0;
#endif

namespace rondel {

struct alignas(64) Scratch::Block {
  Block* previous;
  Index size;
  Index alignment = 2 << 20;
};

namespace {

using Block = Scratch::Block;

constexpr Index kHugePage = 2 << 20;
constexpr Index kLargestKept = 128 << 20;

std::atomic<bool> poisoned{false};

// A block that will not `grow` gets small pages for its end, which cost only what is used.
Block* allocate(Index bytes, Block* previous, bool grow) {
  const Index header = sizeof(Block);
  const Index size = ceil_div(bytes + header, kHugePage) * kHugePage;
  void* memory = ::operator new(size, std::align_val_t(kHugePage));
  advise_huge_pages(memory, grow ? size : bytes + header);
  return new (memory) Block{previous, size - header};
}

// Huge pages keep a matrix of a good share of the cache from colliding with itself there.
Block* allocate_lasting(Index bytes, Block* previous) {
  if (bytes >= kHugePage / 8) return allocate(bytes, previous, true);
  void* memory = ::operator new(bytes + sizeof(Block), std::align_val_t(alignof(Block)));
  return new (memory) Block{previous, bytes, alignof(Block)};
}

void release(Block* block) {
  while (block) {
    const std::align_val_t alignment{static_cast<std::size_t>(block->alignment)};
    ::operator delete(std::exchange(block, block->previous), alignment);
  }
}

struct Spare {
  Block* block = nullptr;
  Index wanted = 0;  // a size that would have served the last call in one piece
  ~Spare() { release(block); }
};

thread_local Spare spare;

std::atomic<Block*> returned[4];  // enough for a stack of a few layers

}  // namespace

Scratch::~Scratch() {
  if (kind_ == kLasting) release(std::exchange(block_, nullptr));
  if (!block_) return;
  const bool keep = !block_->previous && block_->size <= kLargestKept;
  release(keep ? std::exchange(spare.block, block_) : block_);
  spare.wanted = least(total_, kLargestKept);
}

void* Scratch::bytes(Index size) {
  size = ceil_div(size, alignof(Block)) * alignof(Block) + kGap;
  if (!block_ && kind_ == kForACall) block_ = std::exchange(spare.block, nullptr);
  if (!block_ || used_ + size > block_->size) {
    block_ = kind_ == kLasting ? allocate_lasting(size, block_)
                               : allocate(block_ ? size : most(size, spare.wanted), block_, true);
    used_ = 0;
  }
  total_ += size;
  ASAN_POISON_MEMORY_REGION(block_ + 1, used_ ? 0 : block_->size);
  char* data = reinterpret_cast<char*>(block_ + 1) + std::exchange(used_, used_ + size);
  ASAN_UNPOISON_MEMORY_REGION(data, size - kGap);
  return data;
}

float* Scratch::floats(Index count) {
  float* data = array<float>(count);
  if (poisoned) std::fill_n(data, count, std::numeric_limits<float>::quiet_NaN());
  return data;
}

float* Scratch::zeros(Index count) {
  float* data = array<float>(count);
  std::fill_n(data, count, 0.0f);
  return data;
}

void* lend(Index bytes) {
  for (auto& slot : returned) {
    Block* block = slot.exchange(nullptr);
    if (block && bytes <= block->size) return block + 1;
    release(block);
  }
  return allocate(bytes, nullptr, false) + 1;
}

void take_back(void* data) noexcept {
  Block* block = static_cast<Block*>(data) - 1;
  for (auto& slot : returned)
    if (block && block->size <= 2 * kLargestKept) block = slot.exchange(block);
  release(block);
}

void poison_scratch(bool on) { poisoned = on; }

void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] Index bytes) {
#ifdef __linux__
  const Index address = reinterpret_cast<std::intptr_t>(data);
  const Index begin = ceil_div(address, kHugePage) * kHugePage;
  const Index end = (address + bytes) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace rondel
