#include "fiber.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <new>

// Pushes the callee-saved registers, stores the stack pointer in *save, and pops those of `resume`.
// swapcontext() does the same with two system calls, which would be most of the emulator's time.
extern "C" void emulator_switch_stack(void** save, void* resume);

#if defined(__x86_64__)
constexpr int kFrameWords = 8, kReturnWord = 6;
asm(R"(
  .pushsection .text
  .type emulator_switch_stack, @function
emulator_switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection)");
#elif defined(__aarch64__)
constexpr int kFrameWords = 20, kReturnWord = 11;
asm(R"(
  .pushsection .text
  .balign 4
  .type emulator_switch_stack, %function
emulator_switch_stack:
  sub sp, sp, 160
  stp x19, x20, [sp, 0];  stp x21, x22, [sp, 16]; stp x23, x24, [sp, 32]; stp x25, x26, [sp, 48]
  stp x27, x28, [sp, 64]; stp x29, x30, [sp, 80]
  stp d8, d9, [sp, 96]; stp d10, d11, [sp, 112]; stp d12, d13, [sp, 128]; stp d14, d15, [sp, 144]
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  ldp x19, x20, [sp, 0];  ldp x21, x22, [sp, 16]; ldp x23, x24, [sp, 32]; ldp x25, x26, [sp, 48]
  ldp x27, x28, [sp, 64]; ldp x29, x30, [sp, 80]
  ldp d8, d9, [sp, 96]; ldp d10, d11, [sp, 112]; ldp d12, d13, [sp, 128]; ldp d14, d15, [sp, 144]
  add sp, sp, 160
  ret
  .popsection)");
#else
#error "the emulator switches stacks on x86-64 and aarch64 only"
#endif

namespace emulator {
namespace {

constexpr size_t kStackBytes = 128 << 10;
constexpr size_t kMarginBytes = 256 << 10;
[[maybe_unused]] Fiber* suspended;

}  // namespace

char* map_guarded(size_t bytes) {
  void* region = mmap(nullptr, bytes + 2 * kMarginBytes, PROT_NONE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (region == MAP_FAILED) throw std::bad_alloc();
  char* memory = static_cast<char*>(region) + kMarginBytes;
  if (mprotect(memory, bytes, PROT_READ | PROT_WRITE) != 0) throw std::bad_alloc();
  return memory;
}

void Fiber::restart(void (*entry)()) {
  if (!stack_) {
    // Stacks whose tops lay a multiple of the page size apart would share a few cache sets.
    static size_t created = 0;
    stack_ = map_guarded(kStackBytes);
    stack_bytes_ = kStackBytes - created++ % 64 * 448;
  }
  char* top = static_cast<char*>(const_cast<void*>(stack_)) + stack_bytes_;
  if (stack_pointer_) {
    ASAN_UNPOISON_MEMORY_REGION(stack_pointer_, top - static_cast<char*>(stack_pointer_));
  }
  void** frame = reinterpret_cast<void**>(top) - kFrameWords;
  for (int word = 0; word < kFrameWords; ++word) frame[word] = nullptr;
  frame[kReturnWord] = reinterpret_cast<void*>(entry);
  stack_pointer_ = frame;
}

void Fiber::switch_to(Fiber& next) {
#ifdef __SANITIZE_ADDRESS__
  suspended = this;
  __sanitizer_start_switch_fiber(nullptr, next.stack_, next.stack_bytes_);
#endif
  emulator_switch_stack(&stack_pointer_, next.stack_pointer_);
  entered();
}

void Fiber::entered() {
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_finish_switch_fiber(nullptr, &suspended->stack_, &suspended->stack_bytes_);
#endif
}

}  // namespace emulator
