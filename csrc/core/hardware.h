// What the kernels and mbaops._C know about the processor. It is detected once.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>

#if defined(__APPLE__)
#include <sys/sysctl.h>
#endif
#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace mbaops {

// The bytes of the first-level data cache, the second-level cache and the last-level cache, as one
// core sees them.
struct CacheSizes {
  int64_t l1, l2, l3;
};

namespace detail {

// The bytes of the data cache at a level from 1 to 3, or 0 where the system does not tell.
inline int64_t query_cache(int level) {
  int64_t bytes = 0;
#if defined(__APPLE__)
  const char* const names[] = {"hw.l1dcachesize", "hw.l2cachesize", "hw.l3cachesize"};
  size_t size = sizeof bytes;
  sysctlbyname(names[level - 1], &bytes, &size, nullptr, 0);
#else
  // sysconf comes second: it knows nothing on Arm, and may add up all the L3 caches of a socket.
  // In sysfs, index 1 is the instruction cache.
  char path[64];
  std::snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu0/cache/index%d/size",
                level == 1 ? 0 : level);
  if (FILE* file = std::fopen(path, "r")) {
    if (int kibibytes; std::fscanf(file, "%dK", &kibibytes) == 1) bytes = int64_t{kibibytes} << 10;
    std::fclose(file);
  }
#ifdef _SC_LEVEL3_CACHE_SIZE
  const int names[] = {_SC_LEVEL1_DCACHE_SIZE, _SC_LEVEL2_CACHE_SIZE, _SC_LEVEL3_CACHE_SIZE};
  if (bytes <= 0) bytes = sysconf(names[level - 1]);
#endif
#endif
  return std::max<int64_t>(bytes, 0);
}

}  // namespace detail

// An unknown size gets a common value. The first two are kept within the range that the kernels'
// block sizes are made for.
inline const CacheSizes& cache_sizes() {
  static const CacheSizes sizes = [] {
    auto size = [](int level, int64_t common, int64_t least, int64_t most) {
      const int64_t bytes = detail::query_cache(level);
      return std::clamp(bytes ? bytes : common, least, most);
    };
    const int64_t l2 = size(2, 512 << 10, 256 << 10, 4 << 20);
    return CacheSizes{size(1, 32 << 10, 16 << 10, 128 << 10), l2, size(3, 8 << 20, l2, INT32_MAX)};
  }();
  return sizes;
}

// "amd", "intel", "arm" or "other".
inline const char* vendor() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd") ? "amd" : __builtin_cpu_is("intel") ? "intel" : "other";
#elif defined(__aarch64__)
  return "arm";
#else
  return "other";
#endif
}

// Whether a core can issue two vector additions beside two FMAs at its full vector width, which is
// what the paired matrix product needs to gain. AMD's family 1Ah, Zen 5, can.
inline bool has_spare_adders() {
#if defined(__x86_64__)
  unsigned signature, unused;
  return __builtin_cpu_is("amd") && __get_cpuid(1, &signature, &unused, &unused, &unused) &&
         (signature >> 8 & 0xf) + (signature >> 20 & 0xff) == 0x1a;
#else
  return false;
#endif
}

}  // namespace mbaops
