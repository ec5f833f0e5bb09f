// What the kernels' wrappers and the host twins of their PTX can ask of the emulator.
#pragma once

#include <driver_types.h>

#include <cstddef>
#include <cstdint>

namespace emulator {

// Ends the launch, which then throws std::runtime_error with this message.
[[noreturn]] void fail(const char* message);

// Runs thread(closure) once for each thread of the grid.
cudaError_t run(const cudaLaunchConfig_t& config, const void* kernel, void (*thread)(void*),
                void* closure);

int lane();
void block_barrier(int line);

// Waits for the whole warp at this source line and returns the 32 lanes' values, which stay valid
// until the calling thread's next exchange.
constexpr size_t kMaxExchangeBytes = 64;
const void* exchange_bytes(const void* value, size_t bytes, int line);

template <class T>
const T* exchange(const T& value, int line = __builtin_LINE()) {
  static_assert(sizeof(T) <= kMaxExchangeBytes);
  return static_cast<const T*>(exchange_bytes(&value, sizeof(T), line));
}

// The running block's dynamic shared memory.
void* shared_memory();

// Checks and counts one lane's part in a memory instruction. The return address tells
// instructions apart, and a lane that is predicated off reports a null address.
enum class Access { kGlobalLoad, kGlobalStore, kSharedLoad, kSharedStore };
void access(Access kind, const void* address, int bytes);

// cp.async: the target holds NaN until the thread waits for the copy's group. A null source
// fills with zeros.
void copy_async(void* shared, const void* global, int bytes);
void commit_copies();
void wait_copies(int pending_groups);

// Declares global memory that kernels may touch, until forget_buffers().
void declare_buffer(const void* address, size_t bytes);
void forget_buffers();

}  // namespace emulator
