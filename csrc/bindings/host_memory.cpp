#include "bindings/host_memory.h"

#include <dlfcn.h>
#include <sys/mman.h>

#include <cstdlib>
#include <list>
#include <mutex>

namespace mbaops::bindings {
namespace {

// glibc maps a block of this size or more afresh each time. Smaller ones it learns to reuse.
constexpr int64_t kAlwaysMapped = (32 << 20) - (64 << 10);
constexpr int64_t kHugePage = 2 << 20;

// Freeing one untouched block teaches it at once, in place of over a program's first steps. The
// MALLOC_* settings still prevail.
[[maybe_unused]] const bool heap_primed = [] {
  void* volatile block = std::malloc(kAlwaysMapped);
  std::free(block);
  return true;
}();

// glibc aligns a block by splitting slivers off its ends. If those stay in the thread's cache of
// small chunks, the block, once freed, is too small for the same request, and outputs rotate
// through several blocks, each cold in the processor's cache. With that cache full, the slivers
// rejoin it.
void fill_small_chunk_cache() {
  constexpr int kSizes = 6, kDepth = 7;
  void* volatile chunks[kSizes * kDepth];
  for (int i = 0; i < kSizes * kDepth; ++i) chunks[i] = std::malloc(24 + 16 * (i / kDepth));
  for (void* chunk : chunks) std::free(chunk);
}

void* data_at(AtenTensorHandle tensor) {
  void* data = nullptr;
  aoti_torch_get_data_ptr(tensor, &data);
  return data;
}

AtenTensorHandle allocate_fresh(const Shape& shape, const Shape& strides, int32_t dtype,
                                int64_t bytes) {
  if (bytes >= kHugePage / 4) fill_small_chunk_cache();
  AtenTensorHandle tensor;
  if (aoti_torch_empty_strided(shape.size(), shape.data(), strides.data(), dtype,
                               aoti_torch_device_type_cpu(), -1, &tensor) != AOTI_TORCH_SUCCESS) {
    return nullptr;
  }
#ifdef MADV_HUGEPAGE
  if (bytes >= 2 * kHugePage) {
    const int64_t address = reinterpret_cast<intptr_t>(data_at(tensor));
    const int64_t begin = round_up(address, kHugePage);
    const int64_t end = (address + bytes) / kHugePage * kHugePage;
    madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
  }
#endif
  return tensor;
}

// Blocks that glibc would unmap wait here for the next tensor of their size, the newest first.
struct Block {
  Tensor memory;
  int64_t bytes;
};
struct Cache {
  // Only ever tried, so that a fork while another thread holds it costs speed and nothing else.
  std::mutex mutex;
  std::list<Block> idle;
};
Cache& cache = *new Cache;  // never destroyed: tensors may outlive this library's statics

int64_t cache_limit() {
  const char* megabytes = std::getenv("MBAOPS_CACHE_MB");
  return (megabytes ? std::atoi(megabytes) : 256) * int64_t{1 << 20};
}

std::optional<Block> take_block(int64_t bytes) {
  if (const std::unique_lock lock{cache.mutex, std::try_to_lock}) {
    for (auto block = cache.idle.begin(); block != cache.idle.end(); ++block) {
      if (block->bytes < bytes || block->bytes > bytes + bytes / 8) continue;
      Block found = std::move(*block);
      cache.idle.erase(block);
      return found;
    }
  }
  AtenTensorHandle fresh = allocate_fresh({bytes}, {1}, aoti_torch_dtype_uint8(), bytes);
  return fresh ? std::optional(Block{Tensor(fresh), bytes}) : std::nullopt;
}

struct Loan {
  Block block;
  int64_t limit;
};

void give_back(void*, void* context) {
  const std::unique_ptr<Loan> loan(static_cast<Loan*>(context));
  if (const std::unique_lock lock{cache.mutex, std::try_to_lock}) {
    cache.idle.push_front(std::move(loan->block));
    int64_t held = 0;
    cache.idle.remove_if([&](const Block& block) { return (held += block.bytes) > loan->limit; });
  }
}

// torch has this from 2.11 on. With 2.10 nothing is cached.
using FromBlob = AOTITorchError(void*, int64_t, const int64_t*, const int64_t*, int64_t, int32_t,
                                int32_t, int32_t, AtenTensorHandle*, int32_t, const uint8_t*,
                                int64_t, void (*)(void*, void*), void*);
const auto from_blob = reinterpret_cast<FromBlob*>(dlsym(RTLD_DEFAULT, "torch_from_blob"));

}  // namespace

AtenTensorHandle allocate_on_host(const Shape& shape, const Shape& strides, int32_t dtype,
                                  int64_t bytes) {
  const int64_t limit = bytes >= kAlwaysMapped && from_blob ? cache_limit() : -1;
  if (bytes > limit) return allocate_fresh(shape, strides, dtype, bytes);
  std::optional<Block> block = take_block(bytes);
  if (!block) return nullptr;
  void* data = data_at(block->memory.get());
  AtenTensorHandle tensor = nullptr;
  from_blob(data, shape.size(), shape.data(), strides.data(), 0, dtype,
            aoti_torch_device_type_cpu(), -1, &tensor, aoti_torch_layout_strided(), nullptr, 0,
            give_back, new Loan{std::move(*block), limit});
  return tensor;
}

}  // namespace mbaops::bindings
