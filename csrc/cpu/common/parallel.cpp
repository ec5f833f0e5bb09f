// Runs the shares of a job on the framework's threads, and lets a test observe how large they are.
#include "cpu/common/parallel.h"

#include <vector>

namespace mbaops::cpu {
namespace {

// Is called after each job, on the calling thread, with the work that each thread has done.
using Observer = void (*)(int64_t tasks, int64_t threads, const int64_t* work);
Observer observer = nullptr;
thread_local int64_t counted = 0;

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
  char* workspaces = bytes ? device.scratch_array<char>(workers * bytes) : nullptr;
  std::vector<int64_t> done(observer ? workers : 0);
  auto run = [&](int64_t first, int64_t last) {
    for (int64_t worker = first; worker < last; ++worker) {
      const int64_t begin = tasks * worker / workers, end = tasks * (worker + 1) / workers;
      if (observer) counted = 0;
      share(body, begin, end, workspaces + worker * bytes);
      if (observer) done[worker] = counted ? counted : work * (end - begin) / tasks;
    }
  };
  const Device::Task task = [](int64_t first, int64_t last, void* state) {
    (*static_cast<decltype(run)*>(state))(first, last);
  };
  workers == 1 ? run(0, 1) : device.run(workers, task, &run);
  if (observer) observer(tasks, workers, done.data());
}

// Sets the observer, or removes it if it is null. No op may be running.
extern "C" __attribute__((visibility("default"))) void mbaops_observe_jobs(Observer given) {
  observer = given;
}

}  // namespace mbaops::cpu
