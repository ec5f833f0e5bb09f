// The C entry points of a back-end library, which mbaops/native.py calls.
#include <string>

#include "bindings/binding.h"

namespace mbaops::bindings {
namespace {

using Library = torch::stable::detail::StableLibrary;

auto& kernels() {
  static std::vector<std::pair<const char*, BoxedKernel>> list;
  return list;
}

// This is not freed at exit, because torch's dispatcher may be gone by then.
Library* attached = nullptr;

}  // namespace

bool add_kernel(const char* name, BoxedKernel kernel) {
  kernels().emplace_back(name, kernel);
  return true;
}

#pragma GCC visibility push(default)
extern "C" {

void mbaops_detach() {
  delete attached;
  attached = nullptr;
}

// Registers the kernels for a dispatch key, and returns their names, separated by spaces.
const char* mbaops_attach(const char* dispatch_key) {
  static std::string names;
  mbaops_detach();
  names.clear();
  attached = new Library(Library::Kind::IMPL, "mbaops", dispatch_key, __FILE__, __LINE__);
  for (const auto& [name, kernel] : kernels()) {
    attached->impl(name, kernel);
    names.append(name).append(" ");
  }
  return names.c_str();
}
}
#pragma GCC visibility pop

}  // namespace mbaops::bindings
