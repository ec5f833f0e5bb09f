// The list of tile choices, and the C functions through which Python reads and sets them.
#include "cuda/common/tunable.h"

#include <algorithm>
#include <cstring>
#include <string>

namespace mbaops::cuda {
namespace {

std::vector<Tunable*>& tunables() {
  static std::vector<Tunable*> all;
  return all;
}

}  // namespace

Tunable::Tunable(const char* name, std::initializer_list<int> candidates)
    : name(name), candidates(candidates), value(*candidates.begin()) {
  tunables().push_back(this);
}

// Returns one line for each choice: its name, then its candidates.
extern "C" [[gnu::visibility("default")]] const char* mbaops_tile_choices() {
  static const std::string listing = [] {
    std::string text;
    for (const Tunable* tunable : tunables()) {
      text += tunable->name;
      for (int candidate : tunable->candidates) text += " " + std::to_string(candidate);
      text += "\n";
    }
    return text;
  }();
  return listing.c_str();
}

// Returns false, and changes nothing, unless `value` is one of that choice's candidates.
extern "C" [[gnu::visibility("default")]] bool mbaops_choose_tile(const char* name, int value) {
  for (Tunable* tunable : tunables()) {
    const auto& candidates = tunable->candidates;
    if (std::strcmp(tunable->name, name) == 0 &&
        std::count(candidates.begin(), candidates.end(), value)) {
      tunable->value = value;
      return true;
    }
  }
  return false;
}

}  // namespace mbaops::cuda
