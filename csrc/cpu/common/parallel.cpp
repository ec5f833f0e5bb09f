// Runs the shares of a job on the framework's threads, and lets a test observe how large they are.
#include "cpu/common/parallel.h"

#include <vector>

namespace mbaops::cpu {
namespace {

// This is called after each job, on the calling thread, with the work that each thread has done and
// the bytes of the kept workspaces that they have used.
using Observer = void (*)(int64_t threads, const int64_t* work, int64_t kept_bytes);
Observer observer = nullptr;
thread_local int64_t counted = 0;

// A small workspace stays with its thread from job to job, and so in that core's cache. Memory from
// the allocator was often last written by another core, which is slow to give it up.
constexpr int64_t kMostKeptBytes = 2 << 20;

void* kept_workspace(int64_t bytes) {
  struct alignas(128) Line {
    char bytes[128];
  };
  thread_local std::vector<Line> kept;
  if (std::ssize(kept) * 128 < bytes) kept = std::vector<Line>(bytes / 128);
  return kept.data();
}

}  // namespace

int64_t scratch_budget(const Device& device, double share) {
  return (16 << 20) + static_cast<int64_t>(share * device.tensor_bytes);
}

void count_work(int64_t work) {
  if (observer) counted += work;
}

void run_shares(Device& device, int64_t tasks, int64_t work, int64_t bytes, Share share,
                const void* body) {
  if (tasks <= 0) return;
  int64_t useful = std::min(tasks, work / kWorkPerThread);
  if (useful > 2 && bytes) useful = std::clamp<int64_t>(scratch_budget(device) / bytes, 2, useful);
  const int64_t workers = useful < 2 ? 1 : std::min<int64_t>(useful, device.threads());
  bytes = round_up(bytes, 128);
  char* large = bytes > kMostKeptBytes ? device.scratch_array<char>(workers * bytes) : nullptr;
  std::vector<int64_t> done(observer ? workers : 0);
  auto run = [&](int64_t first, int64_t last) {
    for (int64_t worker = first; worker < last; ++worker) {
      const int64_t begin = tasks * worker / workers, end = tasks * (worker + 1) / workers;
      if (observer) counted = 0;
      share(body, begin, end, large ? large + worker * bytes : kept_workspace(bytes));
      if (observer) done[worker] = counted ? counted : work * (end - begin) / tasks;
    }
  };
  const Device::Task task = [](int64_t first, int64_t last, void* state) {
    (*static_cast<decltype(run)*>(state))(first, last);
  };
  workers == 1 ? run(0, 1) : device.run(workers, task, &run);
  if (observer) observer(workers, done.data(), large ? 0 : workers * bytes);
}

// Sets the observer, or removes it if it is null. No op may be running.
extern "C" __attribute__((visibility("default"))) void mbaops_observe_jobs(Observer given) {
  observer = given;
}

}  // namespace mbaops::cpu
