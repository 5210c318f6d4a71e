#pragma once

#include <string>

namespace kiln {

constexpr int kMaxThreads = 256;

/// KILN_THREADS if it is set, else the cores that the affinity mask and the cgroup's quota allow.
int default_thread_count();

/// The whole cores that the quotas on `group` and its ancestors allow (cgroup v1 or v2); kMaxThreads with none.
int cgroup_core_limit(const std::string& mount, const std::string& group);

}  // namespace kiln
