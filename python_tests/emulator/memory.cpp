// The emulator's memory model. Every access is checked for alignment, for lying inside a tensor or
// the block's shared memory, and for a race with another block. On request, the lanes' accesses are
// regrouped into warp instructions to count sectors and bank conflicts.
#include <cuda_runtime.h>

#include <algorithm>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "fiber.h"
#include "state.h"

namespace emulator {
namespace {

constexpr size_t kSharedCapacity = 256 << 10;
constexpr size_t kMaxRaceCheckedBytes = 64 << 20;
constexpr int kNanByte = 0xff;  // repeated, a NaN in every floating-point type
constexpr int kSectorBytes = 32, kBanks = 32;

struct Buffer {
  uintptr_t begin, end;
  std::vector<uint32_t> writer;  // per byte, 1 + the block of this launch that wrote it
};

struct Copy {
  void* target;
  char data[16];
  int bytes, group;
};

struct CopyQueue {
  std::vector<Copy> copies;
  int committed = 0;
};

struct Instruction {
  Access kind;
  int bytes;
  uintptr_t address[32];
};

// The lanes' n-th visits to one call site make up one warp instruction.
struct Site {
  size_t visits[32] = {};
  std::vector<Instruction> instructions;
};

std::vector<Buffer> buffers;
char* shared;
size_t shared_bytes;
uint32_t block_tag;
std::vector<CopyQueue> copy_queues;
std::unordered_map<uintptr_t, Site> sites;
std::unordered_set<uintptr_t> loaded_by_block, loaded_by_launch, stored_by_launch;

bool is_global(Access kind) { return kind == Access::kGlobalLoad || kind == Access::kGlobalStore; }

void check_global(bool is_store, uintptr_t address, int bytes) {
  for (Buffer& buffer : buffers) {
    if (address < buffer.begin || address + bytes > buffer.end) continue;
    const size_t size = buffer.end - buffer.begin;
    if (is_store && buffer.writer.empty() && size <= kMaxRaceCheckedBytes) {
      buffer.writer.resize(size);
    }
    if (buffer.writer.empty()) return;
    uint32_t* writer = &buffer.writer[address - buffer.begin];
    for (int byte = 0; byte < bytes; ++byte) {
      if (writer[byte] != 0 && writer[byte] != block_tag) {
        fail("a race: another block of this launch wrote this address");
      }
      if (is_store) writer[byte] = block_tag;
    }
    return;
  }
  fail("a global access outside every tensor");
}

void check(Access kind, uintptr_t address, int bytes) {
  if (address & (bytes - 1)) fail("a misaligned access");
  if (is_global(kind)) return check_global(kind == Access::kGlobalStore, address, bytes);
  const auto begin = reinterpret_cast<uintptr_t>(shared);
  if (address < begin || address + bytes > begin + shared_bytes) {
    fail("an access outside the block's shared memory");
  }
}

void observe(const void* caller, Access kind, const void* pointer, int bytes) {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  if (address) check(kind, address, bytes);
  if (!settings.count_traffic) return;
  Site& site = sites[reinterpret_cast<uintptr_t>(caller) * 4 + int(kind)];
  const size_t visit = site.visits[lane()]++;
  if (visit == site.instructions.size()) site.instructions.push_back({kind, bytes, {}});
  site.instructions[visit].address[lane()] = address;
}

// Sorts the values and returns the end of the distinct ones.
uintptr_t* distinct(uintptr_t* begin, uintptr_t* end) {
  std::sort(begin, end);
  return std::unique(begin, end);
}

void count_global(const Instruction& instruction) {
  uintptr_t sectors[32], *end = sectors;
  for (uintptr_t address : instruction.address) {
    if (address) *end++ = address / kSectorBytes;
  }
  counters.global_bytes += (end - sectors) * instruction.bytes;
  if (instruction.bytes == 16) counters.wide_bytes += (end - sectors) * 16;
  end = distinct(sectors, end);
  const bool is_store = instruction.kind == Access::kGlobalStore;
  for (const uintptr_t* sector = sectors; sector != end; ++sector) {
    ++counters.request_sectors;
    counters.block_sectors += is_store || loaded_by_block.insert(*sector).second;
    counters.launch_sectors +=
        (is_store ? stored_by_launch : loaded_by_launch).insert(*sector).second;
  }
}

// Shared memory serves 128 bytes at a time: a whole warp of 32-bit accesses, a half of 64-bit ones,
// a quarter of 128-bit ones. Each such phase takes as many wavefronts as its busiest bank has
// words.
void count_shared(const Instruction& instruction) {
  const int words_per_lane = max(1, instruction.bytes / 4), phase_lanes = 32 / words_per_lane;
  for (int first = 0; first < 32; first += phase_lanes) {
    uintptr_t words[32], *end = words;
    for (int lane = first; lane < first + phase_lanes; ++lane) {
      const uintptr_t address = instruction.address[lane];
      for (int word = 0; address && word < words_per_lane; ++word) *end++ = address / 4 + word;
    }
    if (end == words) continue;
    end = distinct(words, end);
    int depth[kBanks] = {};
    for (const uintptr_t* word = words; word != end; ++word) ++depth[*word % kBanks];
    const int wavefronts = *std::max_element(depth, depth + kBanks);
    counters.shared_wavefronts += wavefronts;
    counters.bank_conflicts += wavefronts - 1;
  }
}

}  // namespace

void declare_buffer(const void* address, size_t bytes) {
  const auto begin = reinterpret_cast<uintptr_t>(address);
  buffers.push_back({begin, begin + bytes, {}});
}

void forget_buffers() { buffers.clear(); }
void* shared_memory() { return shared; }

void begin_launch() {
  for (Buffer& buffer : buffers) buffer.writer.clear();
  sites.clear();
  loaded_by_launch = {};
  stored_by_launch = {};
}

void begin_block(int64_t block, int threads, size_t bytes) {
  static char* const region = map_guarded(kSharedCapacity);
  shared_bytes = bytes;
  shared = region + kSharedCapacity - (bytes + 127) / 128 * 128;  // ends at the guard
  std::memset(shared, kNanByte, bytes);
  block_tag = block + 1;
  copy_queues.resize(threads);
  for (CopyQueue& queue : copy_queues) queue.copies.clear();
  loaded_by_block.clear();
}

void end_warp_interval() {
  if (!settings.count_traffic) return;
  for (const auto& [key, site] : sites) {
    for (const Instruction& instruction : site.instructions) {
      is_global(instruction.kind) ? count_global(instruction) : count_shared(instruction);
    }
  }
  sites.clear();
}

void end_thread() {
  if (!copy_queues[thread_rank()].copies.empty()) fail("a thread returned with copies in flight");
}

[[gnu::noinline]] void access(Access kind, const void* address, int bytes) {
  observe(__builtin_return_address(0), kind, address, bytes);
}

[[gnu::noinline]] void copy_async(void* target, const void* source, int bytes) {
  observe(__builtin_return_address(0), Access::kGlobalLoad, source, bytes);
  observe(__builtin_return_address(0), Access::kSharedStore, target, bytes);
  CopyQueue& queue = copy_queues[thread_rank()];
  Copy copy{target, {}, bytes, queue.committed};
  if (source) std::memcpy(copy.data, source, bytes);
  queue.copies.push_back(copy);
  std::memset(target, kNanByte, bytes);
}

void commit_copies() { ++copy_queues[thread_rank()].committed; }

void wait_copies(int pending_groups) {
  CopyQueue& queue = copy_queues[thread_rank()];
  auto copy = queue.copies.begin();
  for (; copy != queue.copies.end() && copy->group < queue.committed - pending_groups; ++copy) {
    std::memcpy(copy->target, copy->data, copy->bytes);
  }
  queue.copies.erase(queue.copies.begin(), copy);
}

}  // namespace emulator
