// Prints the machine's float32 GFLOP/s and its GB/s of reads from memory, on a given number of threads.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <string>
#include <thread>
#include <vector>

namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
using Vec = float __attribute__((vector_size(4 * kLanes)));
constexpr int kChains = 12;
constexpr long kRounds = 20'000'000;
constexpr long kVectors = (512L << 20) / sizeof(Vec);

template <class Step>
float in_chains(long rounds, Step step) {
  Vec chains[kChains];
  for (int i = 0; i < kChains; ++i) chains[i] = Vec{} + static_cast<float>(i);
  for (long round = 0; round < rounds; ++round) {
#pragma GCC unroll kChains
    for (int i = 0; i < kChains; ++i) chains[i] = step(chains[i], round, i);
  }
  Vec total{};
  for (const Vec& chain : chains) total += chain;
  return total[0];
}

template <class Work>
double best_seconds(int count, Work work) {
  double best = 1e9;
  for (int trial = 0; trial < 7; ++trial) {
    const auto start = std::chrono::steady_clock::now();
    {
      std::vector<std::jthread> threads;
      for (int i = 0; i < count; ++i) threads.emplace_back([&, i] { [[maybe_unused]] volatile float kept = work(i); });
    }
    best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

}  // namespace

int main(int argc, char** argv) {
  const int threads = argc > 1 ? std::stoi(argv[1]) : 2;
  const double arithmetic =
      best_seconds(threads, [](int) { return in_chains(kRounds, [](Vec x, long, int) { return x * 0.5F + 0.25F; }); });
  const std::vector<Vec> memory(kVectors, Vec{} + 1);
  const long run = kVectors / threads / kChains;
  const double reading = best_seconds(threads, [&](int thread) {
    return in_chains(run, [&](Vec x, long at, int i) { return x + memory[(thread * kChains + i) * run + at]; });
  });
  std::printf("%.0f %.1f\n", 2e-9 * threads * kRounds * kChains * kLanes / arithmetic,
              1e-9 * kVectors * sizeof(Vec) / reading);
}
