#include "kiln/model.h"

#include "api/checkpoint.h"
#include "api/importing.h"
#include "api/program_parts.h"
#include "autodiff/backward.h"
#include "autodiff/training.h"
#include "ir/printer.h"

namespace kiln {
namespace {

Model model_of(Module module) { return Model(std::make_shared<const Module>(std::move(module))); }

Model optimized(Module module, const CompileOptions& options) {
  optimize(module, detail::observer_for(options));
  return model_of(std::move(module));
}

Module step_of(Module module) {
  std::erase_if(module.methods, [](const Method& method) { return method.name != "step"; });
  std::erase_if(module.state, [](const auto& entry) { return is_optimizer_state(entry.first); });
  for (Method& method : module.methods) method.name = "forward";
  return module;
}

}  // namespace

Model::Model(const Program& program) : Model(model_of(detail::module_of(program))) {}

Model Model::from_methods(const std::vector<ExportedMethod>& methods, const CompileOptions& options) {
  return model_of(detail::import_methods(methods, options));
}

Model Model::from_file(const std::string& path, bool for_training, const CompileOptions& options) {
  Module module = detail::import_file(path, options);
  if (!detail::is_checkpoint(module)) return model_of(std::move(module));
  return model_of(for_training ? step_of(detail::to_checkpoint(std::move(module), path).module)
                               : detail::prediction_module(std::move(module)));
}

Model Model::for_inference(const CompileOptions& options) const { return optimized(freeze(*module_), options); }

Model Model::with_gradients(const CompileOptions& options) const {
  Module module = *module_;
  std::set<std::string> trained;
  for (Method& method : module.methods) {
    method.graph = expand_composites(method.graph, has_gradient_rule);
    method = joint_method(method, module.state);
    trained.insert(method.output_names.end() - method.gradient_count, method.output_names.end());
  }
  detail::observer_for(options)("differentiate", module);
  return optimized(freeze(std::move(module), trained), options);
}

std::vector<MethodSpec> Model::methods() const {
  std::vector<MethodSpec> specs;
  for (const Method& method : module_->methods) specs.push_back(detail::describe(method));
  return specs;
}

std::string Model::graph_text() const { return to_text(*module_); }

}  // namespace kiln
