// Spreads tasks over the framework's threads, each with a private workspace.
#pragma once

#include <algorithm>
#include <concepts>

#include "core/types.h"

namespace mbaops::cpu {

// Waking a thread for fewer multiply-adds (or elements moved) than this costs more than it saves.
constexpr int64_t kWorkPerThread = 1 << 16;

// The bytes that the workspaces of all threads may take together: a fixed allowance, and a share of
// the size of the op's tensors.
int64_t scratch_budget(const Device& device, double share = 1);

// Counts work that a thread is doing, in vector multiply-adds or elements moved, for the tests of
// how work is shared. A body that counts nothing is taken to do its tasks' share of `work`.
void count_work(int64_t work);

// The part of `parallel` that does not depend on the type of its body.
using Share = void (*)(const void* body, int64_t begin, int64_t end, void* workspace);
void run_shares(Device& device, int64_t tasks, int64_t work, int64_t bytes, Share share,
                const void* body);

// Hands out consecutive 64-byte aligned arrays. Without a base it only measures them.
class Arena {
 public:
  explicit Arena(void* base = nullptr) : base_(static_cast<char*>(base)) {}

  template <class T>
  T* take(int64_t count) {
    T* array = base_ ? reinterpret_cast<T*>(base_ + used_) : nullptr;
    used_ += round_up(count * static_cast<int64_t>(sizeof(T)), 64);
    return array;
  }
  int64_t used() const { return used_; }

 private:
  char* base_;
  int64_t used_ = 0;
};

// Calls body(begin, end, workspace) once on each thread, with ranges that cover [0, tasks). `work`
// is the whole job's size, and `workspace` is `bytes` of uninitialised, 64-byte aligned memory.
// Threads beyond the second stay idle where their workspaces would exceed the scratch budget. The
// body must not throw. For results to repeat, they must not depend on where the ranges end.
template <class Body>
void parallel(Device& device, int64_t tasks, int64_t work, int64_t bytes, const Body& body) {
  const Share share = [](const void* erased, int64_t begin, int64_t end, void* workspace) {
    (*static_cast<const Body*>(erased))(begin, end, workspace);
  };
  run_shares(device, tasks, work, bytes, share, &body);
}

// The same without a workspace: body(begin, end).
template <class Body>
void parallel(Device& device, int64_t tasks, int64_t work, const Body& body) {
  parallel(device, tasks, work, 0, [&](int64_t begin, int64_t end, void*) { body(begin, end); });
}

// The same with a workspace of arrays: body(begin, end, carve(arena)). `carve` takes its arrays
// from the arena without touching them, because it is first called to measure them.
template <std::invocable<Arena&> Carve, class Body>
void parallel(Device& device, int64_t tasks, int64_t work, const Carve& carve, const Body& body) {
  Arena measure;
  carve(measure);
  parallel(device, tasks, work, measure.used(), [&](int64_t begin, int64_t end, void* memory) {
    Arena arena(memory);
    auto workspace = carve(arena);
    body(begin, end, workspace);
  });
}

// Calls worker.run(task) for each task, with one Worker(plan, arena) on each thread. The
// constructor takes its arrays from the arena without touching them. An optional worker.prepare()
// fills them.
template <class Worker, class Plan>
void run_workers(Device& device, const Plan& plan, int64_t tasks, int64_t work) {
  parallel(
      device, tasks, work, [&](Arena& arena) { return Worker(plan, arena); },
      [](int64_t begin, int64_t end, Worker& worker) {
        if constexpr (requires { worker.prepare(); }) worker.prepare();
        for (int64_t task = begin; task < end; ++task) worker.run(task);
      });
}

}  // namespace mbaops::cpu
