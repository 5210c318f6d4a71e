#include "autodiff/training.h"

#include "autodiff/backward.h"

namespace kiln {
namespace {

// The group of each parameter that is trained, by its name in the state.
using Membership = std::map<std::string, size_t>;

Membership membership_of(const Optimizer& optimizer, const State& state) {
  Membership groups;
  std::map<std::string, std::string> state_names;
  const bool takes_all = optimizer.groups.size() == 1 && optimizer.groups[0].parameters.empty();
  for (const auto& [name, entry] : state) {
    if (takes_all && entry.requires_grad) groups[name] = 0;
    state_names[name] = name;
    for (const std::string& key : entry.keys) state_names[key] = name;
  }
  for (size_t group = 0; group < optimizer.groups.size(); ++group) {
    for (const std::string& key : optimizer.groups[group].parameters) {
      require<InputError>(state_names.contains(key), "The optimiser has a parameter '{}', but the model does not.",
                          key);
      const std::string& name = state_names.at(key);
      if (!state.at(name).requires_grad) continue;
      require<InputError>(groups.try_emplace(name, group).first->second == group,
                          "The parameter '{}' is in two groups.", key);
    }
  }
  return groups;
}

Value loss_of(Method& method) {
  require<InputError>(!method.graph.outputs.empty(), "The model returns no tensor, so there is no loss.");
  const Value loss(method.graph, method.graph.outputs[0]);
  require<InputError>(
      product(loss.shape()) == 1 && is_floating(loss.dtype()),
      "The loss must be one floating-point number, but is {}. Without loss=, the model's first result is "
      "the loss; otherwise reduce it, as with .mean().",
      loss.type());
  return loss;
}

using NamedSink = std::function<void(const std::string& name, Value gradient)>;

void differentiate_loss(Method& method, StateAccess& access, const Membership& trained, const NamedSink& sink) {
  const Value loss = loss_of(method);
  std::vector<std::string> names;
  std::vector<Value> parameters;
  for (const auto& [name, group] : trained) {
    names.push_back(name);
    parameters.push_back(access.read(name));
  }
  differentiate(loss, parameters, [&](size_t index, Value gradient) { sink(names[index], gradient); });
}

// Without clipping, each update follows its gradient at once, and so no more than one need exist at a time.
class Updates {
 public:
  Updates(Method& method, StateAccess& access, const Optimizer& optimizer, const Membership& trained)
      : updater_(access, optimizer), trained_(trained), clips_(optimizer.max_gradient_norm > 0) {
    method.input_names.emplace_back("optimizer settings");
  }

  void add(const std::string& name, Value gradient) {
    if (!clips_) return updater_.update(name, trained_.at(name), gradient);
    names_.push_back(name);
    gradients_.push_back(gradient);
  }

  void finish() {
    if (!clips_) return;
    const Value factor = updater_.clipping_factor(gradients_);
    for (size_t i = 0; i < names_.size(); ++i) {
      updater_.update(names_[i], trained_.at(names_[i]), gradients_[i] * cast(factor, gradients_[i].dtype()));
    }
  }

 private:
  Updater updater_;
  const Membership& trained_;
  bool clips_;
  std::vector<std::string> names_;
  std::vector<Value> gradients_;
};

Method renamed(Method method, std::string name) {
  method.name = std::move(name);
  method.graph.origin = std::make_shared<const Origin>();
  return method;
}

}  // namespace

Method training_step(const Method& forward, const Optimizer& optimizer, State& state) {
  require<UnsupportedError>(optimizer.kind != OptimizerKind::External,
                            "An external optimiser cannot be part of a step.");
  Method method = renamed(forward, "step");
  StateAccess access(method.graph, state);
  const Membership trained = membership_of(optimizer, state);
  Updates updates(method, access, optimizer, trained);
  differentiate_loss(method, access, trained,
                     [&](const std::string& name, Value gradient) { updates.add(name, gradient); });
  updates.finish();
  return method;
}

Method joint_method(const Method& forward, State& state) {
  Method method = renamed(forward, forward.name);
  StateAccess access(method.graph, state);
  differentiate_loss(method, access, membership_of({}, state), [&](const std::string& name, Value gradient) {
    method.output_names.push_back(name);
    method.graph.outputs.push_back(gradient.id());
    ++method.gradient_count;
  });
  return method;
}

Method gradient_method(const Method& forward, State& state) {
  Method method = renamed(joint_method(forward, state), "gradients");
  method.output_names.erase(method.output_names.begin(), method.output_names.end() - method.gradient_count);
  method.graph.outputs.erase(method.graph.outputs.begin(), method.graph.outputs.end() - method.gradient_count);
  method.graph.state_writes.clear();
  return method;
}

Method accumulation_step(const Method& forward, const Optimizer& optimizer, State& state) {
  Method method = renamed(forward, "step");
  StateAccess access(method.graph, state);
  differentiate_loss(method, access, membership_of(optimizer, state), [&](const std::string& name, Value gradient) {
    const std::string total = optimizer_state_name("gradient", name);
    access.write(total, gradient + access.read(total, access.read(name).type()));
  });
  return method;
}

Method accumulated_update(const Optimizer& optimizer, State& state) {
  Method method{.name = "update", .input_names = {"scale"}};
  StateAccess access(method.graph, state);
  const Value scale = method.graph.add_input({DType::Float64, {}});
  const Membership trained = membership_of(optimizer, state);
  Updates updates(method, access, optimizer, trained);
  for (const auto& [name, group] : trained) {
    const std::string total = optimizer_state_name("gradient", name);
    if (!state.contains(total)) continue;
    const Value sum = access.read(total);
    updates.add(name, sum * cast(scale, sum.dtype()));
    access.write(total, full_like(sum, 0));
  }
  updates.finish();
  return method;
}

}  // namespace kiln
