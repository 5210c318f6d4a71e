#include "core/cores.h"

#include <sched.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <thread>

#include "core/format.h"

namespace kiln {
namespace {

int affinity_cores() {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return static_cast<int>(std::max(1U, std::thread::hardware_concurrency()));
}

int quota_cores(const std::filesystem::path& folder) {
  int64_t quota = 0;
  int64_t period = 0;
  if (!(std::ifstream(folder / "cpu.max") >> quota >> period)) {
    std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
    std::ifstream(folder / "cpu.cfs_period_us") >> period;
  }
  // Rounded down: spinning threads past the quota would get the whole process throttled.
  return quota > 0 && period > 0 ? static_cast<int>(std::clamp<int64_t>(quota / period, 1, kMaxThreads)) : kMaxThreads;
}

int own_cgroup_limit() {
  int limit = kMaxThreads;
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const size_t first = line.find(':');
    const size_t second = line.find(':', first + 1);
    if (second == std::string::npos) continue;
    const std::string controllers = line.substr(first + 1, second - first - 1);
    limit = std::min(limit, cgroup_core_limit("/sys/fs/cgroup/" + controllers, line.substr(second + 1)));
  }
  return limit;
}

}  // namespace

int cgroup_core_limit(const std::string& mount, const std::string& group) {
  std::filesystem::path folder = mount;
  int limit = quota_cores(folder);
  for (const auto& part : std::filesystem::path(group).relative_path()) {
    folder /= part;
    limit = std::min(limit, quota_cores(folder));
  }
  return limit;
}

int default_thread_count() {
  const char* setting = std::getenv("KILN_THREADS");
  if (setting == nullptr || *setting == '\0') return std::min(affinity_cores(), own_cgroup_limit());
  const std::string_view text = setting;
  int count = 0;
  const auto parsed = std::from_chars(text.data(), text.data() + text.size(), count);
  require<InputError>(parsed.ptr == text.data() + text.size() && count >= 1 && count <= kMaxThreads,
                      "KILN_THREADS is '{}', but must be a whole number from 1 to {}.", text, kMaxThreads);
  return count;
}

}  // namespace kiln
