#include "kiln/export.h"

#include <algorithm>
#include <filesystem>

#include "api/exportable.h"
#include "api/program_parts.h"
#include "export/common/quantized_layers.h"
#include "export/litert/litert.h"
#include "export/onnx/onnx.h"
#include "export/stablehlo/stablehlo.h"
#include "formats/json.h"
#include "ir/quantized.h"
#include "ir/rewrite.h"
#include "passes/branches.h"
#include "passes/imported_quantization.h"
#include "passes/integer_regions.h"
#include "passes/limit_sizes.h"
#include "passes/quantize.h"

namespace kiln {
namespace {

// The files of the methods, in their order.
std::vector<std::string> onnx_paths(const Module& module, const std::filesystem::path& path) {
  std::vector<std::string> paths{path};
  exporting::Names stems;
  for (const Method& method : std::span(module.methods).subspan(1)) {
    std::string name = method.name;
    std::ranges::replace_if(name, [](unsigned char letter) { return letter == '/' || letter < ' '; }, '_');
    paths.push_back(std::filesystem::path(path).replace_extension("." + stems.distinct(name) + ".onnx"));
  }
  return paths;
}

// ONNX Runtime has a product from bytes to floats, and IREE fuses whatever follows a layer.
IntegerResults integer_results_of(ExportFormat format) {
  if (format == ExportFormat::StableHlo) return {};
  return {.convolutions = true, .products = format != ExportFormat::Onnx};
}

// XNNPACK has groups of weights only in a layer that rounds its input.
std::optional<Value> rounding_for_groups(const Rewriting& at) {
  const auto layer = at.node.op == Op::MatMul ? exporting::quantized_layer_of(at.copy()) : std::nullopt;
  if (!layer || !layer->weights.is_integer() || layer->weights.groups() == 1) return std::nullopt;
  return at.graph.add(Op::MatMul, at.operands, with_products(at.node.attributes, Format::Int8));
}

Json json_of(std::span<const DynamicSize> sizes) {
  Json list = Json::array();
  for (const DynamicSize& size : sizes)
    list.push_back(Json::array({size.name, size.min, size.max ? Json(*size.max) : Json()}));
  return list;
}

Json json_of(std::span<const TensorSpec> tensors) {
  Json list = Json::array();
  for (const TensorSpec& tensor : tensors)
    list.push_back(Json::array({tensor.name, name_of(tensor.dtype), json_of(tensor.shape)}));
  return list;
}

}  // namespace

Model with_max_size(const Model& model, int64_t max_size) {
  Module module = model.module();
  limit_sizes(module, max_size);
  return Model(std::make_shared<const Module>(std::move(module)));
}

bool is_reduced(const Model& model) {
  return detail::format_of(detail::precision_of(model.module())) != Format::Float32 ||
         std::ranges::any_of(model.module().methods, [](const Method& method) {
           return std::ranges::any_of(method.graph.nodes(), is_integer_dequantize);
         });
}

std::map<std::string, std::string> metadata_of(const Model& model) { return model.module().metadata; }

bool has_state(const Model& model) { return model.module().state.size() > model.module().state.count(kRandomState); }

Module detail::exportable(const Model& model, ExportFormat format) {
  Module module = model.module();
  if (precision_of(module) != Precision::Float32) widen_caches(module);
  for (Method& method : module.methods) {
    method.graph = throughout_branches(sink_constants_into_branches(method.graph), [&](const Graph& graph) {
      return round_results(leave_dynamic_rounding_to_layers(graph), integer_results_of(format));
    });
  }
  return module;
}

Module detail::with_interface(Module module, const Model& model) {
  Json methods = Json::array();
  for (const MethodSpec& spec : model.methods()) {
    methods.push_back({{"name", spec.name},
                       {"inputs", json_of(spec.inputs)},
                       {"outputs", json_of(spec.outputs)},
                       {"sizes", json_of(spec.sizes)},
                       {"changed_inputs", spec.changed_inputs},
                       {"structure", spec.structure},
                       {"gradient_count", spec.gradient_count}});
  }
  module.metadata["kiln:interface"] = write_json({{"methods", methods}, {"has_state", has_state(model)}});
  return module;
}

Model as_exported(const Model& model, ExportFormat format, double nudge) {
  Module module = detail::exportable(model, format);
  detail::set_precision(module, Precision::Float32);
  for (Method& method : module.methods) {
    method.graph = throughout_branches(method.graph, [&](const Graph& graph) {
      return nudge_roundings(format == ExportFormat::ExecuTorch ? rewrite(graph, rounding_for_groups) : graph, nudge,
                             format == ExportFormat::Onnx);
    });
  }
  return Model(std::make_shared<const Module>(std::move(module)));
}

void write_onnx(const Model& model, const std::string& path, const OnnxOptions& options) {
  require<InputError>(options.opset >= onnx::kMinOpset && options.opset <= onnx::kMaxOpset,
                      "opset is {}, but must be from {} to {}.", options.opset, onnx::kMinOpset, onnx::kMaxOpset);
  const Module module = detail::with_interface(detail::exportable(model, ExportFormat::Onnx), model);
  const std::vector<std::string> paths = onnx_paths(module, path);
  std::vector<onnx::Document> documents;
  exporting::TensorPool pool;
  Json files = Json::object();
  for (const Method& method : module.methods) {
    files[method.name] = std::filesystem::path(paths[documents.size()]).filename();
    documents.push_back(onnx::translate(method, module.state, options.opset, pool));
  }
  for (size_t i = 0; i < documents.size(); ++i) {
    onnx::Document& document = documents[i];
    Json state = Json::array();
    for (const onnx::Port& port : std::span(document.main.inputs).subspan(module.methods[i].input_names.size())) {
      state.push_back(document.names[port.slot]);
      if (!options.state_defaults) document.initializers.erase(port.slot);
    }
    document.metadata = module.metadata;
    // A tokenizer takes megabytes, so only the first file has it.
    if (i > 0) document.metadata.erase("tokenizer");
    if (i > 0) document.metadata.erase("kiln:interface");
    if (!state.empty()) document.metadata["kiln:state"] = write_json(state);
    if (documents.size() > 1) document.metadata["kiln:files"] = write_json(files);
  }
  onnx::save(documents, paths, options.external_data);
}

void write_stablehlo(const Model& model, const std::string& path, const StableHloOptions& options) {
  stablehlo::Document document(options.external_data);
  stablehlo::translate(detail::exportable(model, ExportFormat::StableHlo), document);
  document.save(path, model.module().metadata);
}

void write_litert(const Model& model, const std::string& path) {
  require<UnsupportedError>(
      std::ranges::count(model.module().methods, 0, &Method::gradient_count) == std::ssize(model.module().methods),
      "A .tflite file cannot hold a training step. Export it to .onnx, .vmfb or .pte.");
  litert::write(detail::with_interface(detail::exportable(model, ExportFormat::LiteRT), model), path);
}

}  // namespace kiln
