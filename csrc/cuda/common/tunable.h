// A launcher's tile choice. The GPU check sweeps each one's candidates to find the fastest, and the
// tests run each to see that it is right.
#pragma once

#include <initializer_list>
#include <vector>

namespace mbaops::cuda {

class Tunable {
 public:
  // Define at namespace scope. The name is "<op>.<what>"; the first candidate is the default.
  Tunable(const char* name, std::initializer_list<int> candidates);

  operator int() const { return value; }

  const char* const name;
  const std::vector<int> candidates;
  int value;
};

}  // namespace mbaops::cuda
