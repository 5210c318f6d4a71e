#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <thread>

#include "core/checksum.h"
#include "core/cores.h"
#include "core/elements.h"
#include "harness.h"

namespace kiln::testing {
namespace {

TEST(Checksum, IsTheOneThatZipUses) {
  const auto of = [](std::string_view text, uint32_t previous = 0) {
    return crc32(std::as_bytes(std::span(text)), previous);
  };
  EXPECT_EQ(of("123456789"), 0xcbf43926);
  EXPECT_EQ(of("jumps over the lazy dog", of("The quick brown fox ")), 0x414fa339);
}

TEST(Elements, EveryHalfSurvivesARoundTrip) {
  for (DType dtype : {DType::Float16, DType::BFloat16}) {
    const Tensor all = Tensor::empty(dtype, {65536});
    for (int bits = 0; bits < 65536; ++bits) all.data<uint16_t>()[bits] = bits;
    const std::vector<float> values = elements_of<float>(all);
    const Tensor again = tensor_of(dtype, {65536}, values);
    for (int bits = 0; bits < 65536; ++bits)
      ASSERT_TRUE(std::isnan(values[bits]) || again.data<uint16_t>()[bits] == bits);
  }
}

TEST(Elements, HalvesRoundToEven) {
  EXPECT_EQ(elements_of<float>(tensor_of<float>(DType::Float16, {4}, {2049, 2051, 65519, 65520})),
            (std::vector<float>{2048, 2052, 65504, INFINITY}));
}

TEST(Cores, TheTightestCgroupQuotaWins) {
  const std::filesystem::path root = ::testing::TempDir() + "kiln-cgroup-" + std::to_string(getpid());
  std::filesystem::create_directories(root / "pod" / "job");
  std::ofstream(root / "pod" / "job" / "cpu.max") << "max 100000\n";
  EXPECT_EQ(cgroup_core_limit(root, "/pod/job"), kMaxThreads);
  std::ofstream(root / "pod" / "cpu.max") << "350000 100000\n";
  EXPECT_EQ(cgroup_core_limit(root, "/pod/job"), 3);
  std::ofstream(root / "cpu.cfs_quota_us") << "50000\n";
  std::ofstream(root / "cpu.cfs_period_us") << "100000\n";
  EXPECT_EQ(cgroup_core_limit(root, "/pod/job"), 1);
  std::filesystem::remove_all(root);
}

bool runs_each_task_once(const ThreadPool& pool, int64_t count) {
  std::vector<int> runs(count);
  std::vector<std::atomic<int>> occupants(pool.threads());
  std::atomic<bool> threads_apart = true;
  pool.run(count, [&](int64_t index, int thread) {
    if (++occupants[thread] != 1) threads_apart = false;
    ++runs[index];
    --occupants[thread];
  });
  return threads_apart && std::ranges::count(runs, 1) == count;
}

TEST(ThreadPool, ServesSeveralCallersAtOnce) {
  std::atomic<int> failures = 0;
  std::vector<std::thread> callers(3);
  for (std::thread& caller : callers) {
    caller = std::thread([&] {
      for (int round = 0; round < 3000; ++round) failures += runs_each_task_once(ThreadPool(3), round % 23) ? 0 : 1;
    });
  }
  for (std::thread& caller : callers) caller.join();
  EXPECT_EQ(failures, 0);
}

TEST(ThreadPool, WorksInAForkedChild) {
  ASSERT_TRUE(runs_each_task_once(ThreadPool(2), 100));
  const pid_t child = fork();
  if (child == 0) _exit(runs_each_task_once(ThreadPool(2), 100) ? 0 : 1);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace kiln::testing
