#include "formats/upgrade.h"

#include <algorithm>

#include "core/format.h"
#include "formats/json.h"

// The names are spelled out here, since they are those of one version and must not follow later changes.
namespace kiln {
namespace {

// Version 1 counted a checkpoint's updates for each group, and version 2 counts them for each parameter.
void count_steps_by_parameter(Module& module) {
  if (!module.metadata.contains("kiln:training")) return;
  const Json groups = parse_json(module.metadata.at("kiln:training")).at("groups");
  State& state = module.state;
  for (size_t group = 0; group < groups.size(); ++group) {
    const auto count = state.extract(message("kiln:updates:{}", group));
    if (count.empty()) continue;
    const auto members = groups.at(group).at("parameters").get<std::vector<std::string>>();
    const auto is_member = [&](const std::string& key) { return std::ranges::count(members, key) > 0; };
    for (const auto& [name, entry] : State(state)) {
      const bool has_moments = state.contains("kiln:exp_avg:" + name) || state.contains("kiln:momentum_buffer:" + name);
      const bool belongs =
          (groups.size() == 1 && members.empty()) || is_member(name) || std::ranges::any_of(entry.keys, is_member);
      if (has_moments && belongs) state["kiln:step:" + name] = count.mapped();
    }
  }
}

}  // namespace

void upgrade(Module& module, uint32_t version) {
  if (version < 2) count_steps_by_parameter(module);
}

}  // namespace kiln
