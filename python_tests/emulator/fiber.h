// A stack and a saved context: one for each CUDA thread, and one for the scheduler.
#pragma once

#include <cstddef>

namespace emulator {

class Fiber {
 public:
  // Makes the next switch to this fiber enter `entry`, which must never return.
  void restart(void (*entry)());

  // Suspends this fiber, which is the running one, and resumes `next`.
  void switch_to(Fiber& next);

  // The first call of a fiber's entry function.
  static void entered();

 private:
  void* stack_pointer_ = nullptr;
  const void* stack_ = nullptr;
  size_t stack_bytes_ = 0;
};

// Maps memory that has an inaccessible margin on either side, for the life of the process.
char* map_guarded(size_t bytes);

}  // namespace emulator
