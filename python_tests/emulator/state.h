// The emulator's settings and counters, which Python reads and writes through ctypes.
#pragma once

#include <cstddef>
#include <cstdint>

namespace emulator {

struct Settings {
  int64_t reverse = 0;  // runs blocks, warps and lanes from last to first
  int64_t architecture = 90;
  int64_t multiprocessors = 2;
  int64_t count_traffic = 0;
  int64_t edge_blocks = 0;  // if positive, runs only this many blocks at each end of a grid
};

struct Counters {
  int64_t launches;
  int64_t blocks;
  int64_t global_bytes;     // what the threads asked for
  int64_t wide_bytes;       // the part of it in 128-bit accesses
  int64_t request_sectors;  // 32-byte sectors, summed over warp instructions
  int64_t block_sectors;    // the same, but a sector that a block loads again counts once
  int64_t launch_sectors;   // distinct sectors loaded, plus distinct sectors stored, per launch
  int64_t shared_wavefronts;
  int64_t bank_conflicts;  // wavefronts beyond the fewest that the accesses' widths allow
};

extern Settings settings;
extern Counters counters;

// Between the scheduler and the memory model.
int thread_rank();
void begin_launch();
void begin_block(int64_t block, int threads, size_t shared_bytes);
void end_warp_interval();  // the running warp's lanes have all reached a barrier or returned
void end_thread();

}  // namespace emulator
