// A launcher's choice of a tile size. bench/gpu.py times each candidate to find the fastest, and
// the tests check the results of each.
#pragma once

#include <initializer_list>
#include <vector>

namespace mbaops::cuda {

class Tunable {
 public:
  // Define one at namespace scope, with the name "<op>.<what>". The first candidate is the default.
  Tunable(const char* name, std::initializer_list<int> candidates);

  operator int() const { return value; }

  const char* const name;
  const std::vector<int> candidates;
  int value;
};

}  // namespace mbaops::cuda
