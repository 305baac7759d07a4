// The floor under a decoding step: reading as many bytes as the weights take, and nothing else.
// Usage: read_memory BYTES THREADS. Each line of input gets the seconds of the fastest way tried.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <iostream>
#include <string>
#include <thread>
#include <vector>

using Line = uint64_t __attribute__((vector_size(64)));
volatile uint64_t sink;

// Several streams at once, and prefetching, can each keep more cache misses in flight.
template <int Streams, int Ahead, int Locality = 2>
void read_lines(const Line* lines, size_t count) {
  const size_t length = count / Streams;
  uint64_t sum = 0;
  for (size_t i = 0; i < length; ++i) {
    for (int stream = 0; stream < Streams; ++stream) {
      const Line* line = lines + stream * length + i;
      if (Ahead) __builtin_prefetch(line + Ahead, 0, Locality);
      sum += (*line)[0];  // One word brings the whole cache line.
    }
  }
  sink = sum;
}

int main(int, char** arguments) {
  const size_t bytes = std::stoull(arguments[1]), threads = std::stoull(arguments[2]);
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return 1;
#ifdef MADV_HUGEPAGE
  madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  std::memset(memory, 1, bytes);
  const size_t share = bytes / sizeof(Line) / threads;

  for (std::string request; std::getline(std::cin, request);) {
    double best = 1e9;
    for (auto read : {read_lines<1, 0>, read_lines<2, 32>, read_lines<4, 0>, read_lines<4, 32>,
                      read_lines<8, 16>, read_lines<2, 64, 3>}) {
      const auto start = std::chrono::steady_clock::now();
      std::vector<std::thread> workers;
      for (size_t i = 0; i < threads; ++i) {
        workers.emplace_back(read, static_cast<Line*>(memory) + i * share, share);
      }
      for (auto& worker : workers) worker.join();
      const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
      best = std::min(best, took.count());
    }
    std::cout << best << std::endl;
  }
}
