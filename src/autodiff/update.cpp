#include "autodiff/update.h"

#include <algorithm>
#include <set>

#include "core/elements.h"

namespace kiln {
namespace {

enum Setting : uint8_t {
  kLearningRate,
  kWeightDecay,
  kMomentum,
  kDampening,
  kBeta1,
  kBeta2,
  kEpsilon,
  kMaxNorm,
  kSettingCount
};

Value setting_of(Value settings, size_t group, Setting setting) {
  return reshape(slice(slice(settings, 0, static_cast<int64_t>(group), 1), 1, int64_t{setting}, 1), {});
}

}  // namespace

std::string optimizer_state_name(std::string_view role, const std::string& parameter) {
  return message("kiln:{}:{}", role, parameter);
}

std::pair<std::string, std::string> role_and_parameter(const std::string& name) {
  const size_t start = name.find(':') + 1;
  const size_t end = name.find(':', start);
  return {name.substr(start, end - start), end == std::string::npos ? "" : name.substr(end + 1)};
}

int64_t steps_of(const State& state, const std::string& parameter) {
  const auto found = state.find(optimizer_state_name("step", parameter));
  if (found == state.end()) return 0;
  const Tensor& count = found->second.value;
  require<InputError>(count.dtype() == DType::Int64 && count.shape().empty() && *count.data<int64_t>() >= 0 &&
                          *count.data<int64_t>() < int64_t{1} << 53,
                      "The optimiser's step count for '{}' must be one whole number from 0 up.", parameter);
  return *count.data<int64_t>();
}

void settle_step_counts(State& state, const State& written) {
  const auto updates = state.extract(kUpdateCount);
  if (updates.empty()) return;
  for (const auto& [name, entry] : written) {
    const auto [role, parameter] = role_and_parameter(name);
    if (!is_optimizer_state(name) || (role != "exp_avg" && role != "momentum_buffer")) continue;
    const int64_t steps = steps_of(state, parameter) + *updates.mapped().value.data<int64_t>();
    state[optimizer_state_name("step", parameter)].value = tensor_of<int64_t>(DType::Int64, {}, {steps});
  }
}

bool is_optimizer_state(const std::string& name) { return name.starts_with("kiln:") && name != kRandomState; }

Tensor optimizer_settings(const Optimizer& optimizer) {
  std::vector<double> values;
  for (const ParameterGroup& group : optimizer.groups) {
    values.insert(values.end(), {group.learning_rate, group.weight_decay, group.momentum, group.dampening, group.beta1,
                                 group.beta2, group.epsilon, optimizer.max_gradient_norm});
  }
  return tensor_of(DType::Float64, {std::ssize(optimizer.groups), kSettingCount}, values);
}

bool have_same_graph(const Optimizer& a, const Optimizer& b) {
  const auto form = [](const ParameterGroup& group) {
    return std::tuple(group.weight_decay != 0, group.momentum != 0, group.maximize, group.nesterov, group.amsgrad,
                      group.decoupled_weight_decay);
  };
  return a.kind == b.kind && (a.max_gradient_norm > 0) == (b.max_gradient_norm > 0) &&
         a.accumulation_steps == b.accumulation_steps && std::ranges::equal(a.groups, b.groups, [&](auto& x, auto& y) {
           return form(x) == form(y) && x.parameters == y.parameters;
         });
}

StateAccess::StateAccess(Graph& graph, State& state) : graph_(graph), state_(state) {
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (graph[id].op == Op::State) reads_.emplace(graph[id].attributes.text("name"), Value(graph, id));
  }
}

Value StateAccess::read(const std::string& name) {
  const Tensor& value = state_.at(name).value;
  if (!reads_.contains(name)) reads_[name] = graph_.read_state(name, {value.dtype(), to_shape(value.shape())});
  return reads_.at(name);
}

Value StateAccess::read(const std::string& name, const Type& type) {
  if (!state_.contains(name)) state_[name].value = Tensor::zeros(type.dtype, evaluate(type.shape, {}));
  const Value value = read(name);
  require<InputError>(value.type() == type, "The optimiser's state '{}' is {}, but must be {}.", name, value.type(),
                      type);
  return value;
}

Updater::Updater(StateAccess& state, const Optimizer& optimizer)
    : state_(state),
      optimizer_(optimizer),
      settings_(state.graph().add_input({DType::Float64, {std::ssize(optimizer.groups), int64_t{kSettingCount}}})),
      updates_(state.read(kUpdateCount, {DType::Int64, {}})) {
  state.write(kUpdateCount, updates_ + 1);
  // Made ahead of the backward pass, so that nothing comes between a gradient and the update that joins it.
  std::set<int64_t> ages;
  for (const auto& [name, entry] : state.values()) {
    if (entry.requires_grad) ages.insert(steps_of(state.values(), name));
  }
  for (size_t group = 0; group < optimizer.groups.size(); ++group) {
    for (const int64_t steps : ages) factors_.emplace(std::pair(group, steps), factors_of(group, steps));
  }
}

Updater::Factors Updater::factors_of(size_t group, int64_t steps) const {
  const auto setting = [&](Setting which) { return setting_of(settings_, group, which); };
  const Value earlier = updates_ + Dim(steps);
  const Value count = cast(earlier + 1, DType::Float64);
  const bool is_adam = optimizer_.kind == OptimizerKind::Adam;
  const Value rate = setting(kLearningRate);
  return {.step_size = is_adam ? -rate / (1 - pow(setting(kBeta1), count)) : -rate,
          .decay = setting(kWeightDecay),
          .kept_weight = 1 - rate * setting(kWeightDecay),
          .momentum = setting(is_adam ? kBeta1 : kMomentum),
          // SGD's first step fills its buffer with the gradient itself.
          .gradient_share = is_adam ? 1 - setting(kBeta1) : where(equal(earlier, 0), 1, 1 - setting(kDampening)),
          .beta2 = setting(kBeta2),
          .square_share = 1 - setting(kBeta2),
          .correction = rsqrt(1 - pow(setting(kBeta2), count)),
          .epsilon = setting(kEpsilon)};
}

Value Updater::clipping_factor(const std::vector<Value>& gradients) const {
  Value total = scalar(state_.graph(), DType::Float32, 0.0);
  for (const Value& gradient : gradients) {
    const Value wide = cast(gradient, std::max(gradient.dtype(), DType::Float32));
    total = total + cast(reshape(sum(wide * wide, axis_range(0, wide.rank())), {}), DType::Float32);
  }
  return minimum(cast(setting_of(settings_, 0, kMaxNorm), DType::Float32) / (sqrt(total) + 1e-6), 1);
}

Value Updater::descend(const std::string& name, Value weight, Value gradient, const ParameterGroup& group,
                       const Factors& factors) {
  if (group.momentum != 0) {
    const Type type = state_.read(name).type();
    const std::string buffer = optimizer_state_name("momentum_buffer", name);
    const Value velocity = widened(state_.read(buffer, type)) * factors.momentum + gradient * factors.gradient_share;
    state_.write(buffer, cast(velocity, type.dtype));
    gradient = group.nesterov ? gradient + velocity * factors.momentum : velocity;
  }
  return gradient * factors.step_size + weight;
}

Value Updater::adapt(const std::string& name, Value weight, Value gradient, const ParameterGroup& group,
                     const Factors& factors) {
  const Type type = state_.read(name).type();
  const auto moment = [&](std::string_view role, auto advance) {
    const Value value = advance(widened(state_.read(optimizer_state_name(role, name), type)));
    state_.write(optimizer_state_name(role, name), cast(value, type.dtype));
    return value;
  };
  const Value mean =
      moment("exp_avg", [&](Value old) { return old * factors.momentum + gradient * factors.gradient_share; });
  Value square =
      moment("exp_avg_sq", [&](Value old) { return old * factors.beta2 + gradient * factors.square_share * gradient; });
  if (group.amsgrad) square = moment("max_exp_avg_sq", [&](Value old) { return maximum(old, square); });
  return weight + mean / (sqrt(square) * factors.correction + factors.epsilon) * factors.step_size;
}

void Updater::update(const std::string& parameter, size_t group_index, Value gradient) {
  const ParameterGroup& group = optimizer_.groups[group_index];
  Graph& graph = state_.graph();
  const auto changed = graph.state_writes.find(parameter);  // by the forward pass
  const Value stored = changed == graph.state_writes.end() ? state_.read(parameter) : Value(graph, changed->second);
  // Half precision cannot hold such settings as 0.999 and 1e-8.
  Value weight = widened(stored);
  gradient = widened(gradient);
  Factors factors = factors_.at({group_index, steps_of(state_.values(), parameter)});
  for (Value* factor :
       {&factors.step_size, &factors.decay, &factors.kept_weight, &factors.momentum, &factors.gradient_share,
        &factors.beta2, &factors.square_share, &factors.correction, &factors.epsilon}) {
    *factor = cast(*factor, weight.dtype());
  }
  if (group.maximize) gradient = -gradient;
  if (group.weight_decay != 0 && group.decoupled_weight_decay) {
    weight = weight * factors.kept_weight;
  } else if (group.weight_decay != 0) {
    gradient = gradient + weight * factors.decay;
  }
  weight = optimizer_.kind != OptimizerKind::Adam ? descend(parameter, weight, gradient, group, factors)
                                                  : adapt(parameter, weight, gradient, group, factors);
  state_.write(parameter, cast(weight, stored.dtype()));
}

}  // namespace kiln
