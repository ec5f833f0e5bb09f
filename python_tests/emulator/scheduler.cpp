// Runs a grid on the CPU: one block at a time, one fiber per thread. Each warp runs as far as the
// next block barrier before another starts, and each lane as far as the next warp operation. That
// is the most lopsided schedule that CUDA allows, so a missing barrier shows in one of the two
// orders.
#include <cuda_runtime.h>
#include <dlfcn.h>

#include <map>
#include <mutex>
#include <set>
#include <stdexcept>
#include <string>

#include "fiber.h"
#include "state.h"

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace emulator {

Settings settings;
Counters counters;

namespace {

constexpr int kMaxThreads = 1024;
constexpr size_t kDefaultSharedBytes = 48 << 10;

enum class Stop { kWarpOperation, kBlockBarrier, kReturned };

struct Thread {
  Fiber fiber;
  uint3 index;
  Stop stop;
  int line;
};

Thread threads[kMaxThreads];
Fiber scheduler;
int running;
void (*thread_body)(void*);
void* thread_closure;
std::string failure;
std::map<const void*, size_t> shared_opt_in;
std::set<const void*> launched;

// Lanes fill one buffer while slower lanes still read the other.
alignas(16) char exchanged[2][32 * kMaxExchangeBytes];
int exchange_turn;

int max_shared_bytes() {
  switch (settings.architecture) {
    case 75:
      return 64 << 10;
    case 80:
      return 163 << 10;
    case 90:
    case 100:
      return 227 << 10;
    default:
      return 99 << 10;
  }
}

int64_t in_order(int64_t index, int64_t count) {
  return settings.reverse ? count - 1 - index : index;
}

uint3 unravel(int64_t index, dim3 extent) {
  return {unsigned(index % extent.x), unsigned(index / extent.x % extent.y),
          unsigned(index / extent.x / extent.y)};
}

void suspend(Stop stop, int line) {
  Thread& thread = threads[running];
  thread.stop = stop;
  thread.line = line;
  thread.fiber.switch_to(scheduler);
}

void thread_main() {
  Fiber::entered();
  thread_body(thread_closure);
  end_thread();
  suspend(Stop::kReturned, 0);
}

[[noreturn]] void raise(const std::string& message) {
  throw std::runtime_error("CUDA emulator: " + message + " (block " + std::to_string(blockIdx.x) +
                           ", thread " + std::to_string(running) + ")");
}

// Checks that threads [first, first + count) all stopped at the same place.
Stop common_stop(int first, int count) {
  const Thread& leader = threads[first];
  for (running = first; running < first + count; ++running) {
    const Thread& thread = threads[running];
    if (thread.stop != leader.stop || thread.line != leader.line) {
      raise("threads diverge at a barrier or warp operation: lines " + std::to_string(leader.line) +
            " and " + std::to_string(thread.line) + ", where 0 is a return");
    }
  }
  return leader.stop;
}

void run_warp(int first, int lanes) {
  while (true) {
    for (int step = 0; step < lanes; ++step) {
      running = first + in_order(step, lanes);
      threadIdx = threads[running].index;
      scheduler.switch_to(threads[running].fiber);
      if (!failure.empty()) raise(failure);
    }
    end_warp_interval();
    if (common_stop(first, lanes) != Stop::kWarpOperation) return;
    if (lanes != 32) raise("a warp operation in a partial warp");
    exchange_turn ^= 1;
  }
}

void run_block(int count) {
  for (int rank = 0; rank < count; ++rank) threads[rank].fiber.restart(thread_main);
  const int warps = (count + 31) / 32;
  do {
    for (int step = 0; step < warps; ++step) {
      const int first = 32 * in_order(step, warps);
      run_warp(first, min(32, count - first));
    }
  } while (common_stop(0, count) == Stop::kBlockBarrier);
}

}  // namespace

int thread_rank() { return running; }
int lane() { return running % 32; }
void block_barrier(int line) { suspend(Stop::kBlockBarrier, line); }

void fail(const char* message) {
  failure = message;
  suspend(Stop::kReturned, 0);
  __builtin_unreachable();
}

const void* exchange_bytes(const void* value, size_t bytes, int line) {
  char* buffer = exchanged[exchange_turn];
  std::memcpy(buffer + lane() * bytes, value, bytes);
  suspend(Stop::kWarpOperation, line);
  return buffer;
}

cudaError_t run(const cudaLaunchConfig_t& config, const void* kernel, void (*body)(void*),
                void* closure) {
  static std::mutex one_launch;
  const std::lock_guard lock(one_launch);
  const dim3 grid = config.gridDim, block = config.blockDim;
  const int64_t blocks = int64_t{grid.x} * grid.y * grid.z;
  const int64_t count = int64_t{block.x} * block.y * block.z;
  if (blocks == 0 || grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535 || count == 0 ||
      count > kMaxThreads || block.z > 64) {
    return cudaErrorInvalidConfiguration;
  }
  if (config.dynamicSmemBytes > max(kDefaultSharedBytes, shared_opt_in[kernel]) ||
      config.dynamicSmemBytes > size_t(max_shared_bytes())) {
    return cudaErrorInvalidValue;
  }

  gridDim = grid;
  blockDim = block;
  thread_body = body;
  thread_closure = closure;
  failure.clear();
  for (int rank = 0; rank < count; ++rank) threads[rank].index = unravel(rank, block);
  ++counters.launches;
  launched.insert(kernel);
  counters.blocks += blocks;
  begin_launch();
  const int64_t edge = settings.edge_blocks;
  for (int64_t step = 0; step < blocks; ++step) {
    if (edge > 0 && step == edge) step = max(step, blocks - edge);
    const int64_t index = in_order(step, blocks);
    blockIdx = unravel(index, grid);
    begin_block(index, count, config.dynamicSmemBytes);
    run_block(count);
  }
  return cudaSuccess;
}

}  // namespace emulator

extern "C" {

[[gnu::visibility("default")]] emulator::Settings* emulator_settings() {
  return &emulator::settings;
}

[[gnu::visibility("default")]] emulator::Counters* emulator_counters() {
  return &emulator::counters;
}

// Returns the address within this library of a kernel that has run, and forgets it. Returns 0 if
// there is none left.
[[gnu::visibility("default")]] int64_t emulator_pop_launched() {
  if (emulator::launched.empty()) return 0;
  const void* kernel = emulator::launched.extract(emulator::launched.begin()).value();
  Dl_info library;
  dladdr(kernel, &library);
  return static_cast<const char*>(kernel) - static_cast<const char*>(library.dli_fbase);
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int) {
  switch (name) {
    case cudaDevAttrComputeCapabilityMajor:
      *value = emulator::settings.architecture / 10;
      return cudaSuccess;
    case cudaDevAttrComputeCapabilityMinor:
      *value = emulator::settings.architecture % 10;
      return cudaSuccess;
    case cudaDevAttrMultiProcessorCount:
      *value = emulator::settings.multiprocessors;
      return cudaSuccess;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      *value = emulator::max_shared_bytes();
      return cudaSuccess;
    default:
      return cudaErrorInvalidValue;
  }
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute name, int value) {
  if (name != cudaFuncAttributeMaxDynamicSharedMemorySize || value > emulator::max_shared_bytes()) {
    return cudaErrorInvalidValue;
  }
  emulator::shared_opt_in[kernel] = value;
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorInvalidConfiguration ? "invalid configuration" : "invalid argument";
}

}  // extern "C"
