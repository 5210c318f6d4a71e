#include "kiln/export.h"

#include <algorithm>
#include <filesystem>

#include "api/exportable.h"
#include "api/program_parts.h"
#include "export/litert/litert.h"
#include "export/onnx/onnx.h"
#include "export/stablehlo/stablehlo.h"
#include "formats/json.h"
#include "ir/quantized.h"
#include "passes/imported_quantization.h"
#include "passes/integer_regions.h"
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

}  // namespace

bool is_reduced(const Model& model) {
  const auto reads_integers = [](const Node& node) {
    return node.op == Op::Dequantize && info(format_in(node.attributes)).is_integer();
  };
  return detail::format_of(detail::precision_of(model.module())) != Format::Float32 ||
         std::ranges::any_of(model.module().methods, [&](const Method& method) {
           return std::ranges::any_of(method.graph.nodes(), reads_integers);
         });
}

std::map<std::string, std::string> metadata_of(const Model& model) { return model.module().metadata; }

bool has_state(const Model& model) { return model.module().state.size() > model.module().state.count(kRandomState); }

Module detail::exportable(const Model& model, ExportFormat format) {
  Module module = model.module();
  if (precision_of(module) != Precision::Float32) widen_caches(module);
  for (Method& method : module.methods)
    method.graph = round_results(leave_dynamic_rounding_to_layers(method.graph), integer_results_of(format));
  return module;
}

Model as_exported(const Model& model, ExportFormat format, double nudge) {
  Module module = detail::exportable(model, format);
  detail::set_precision(module, Precision::Float32);
  for (Method& method : module.methods)
    method.graph = nudge_roundings(method.graph, nudge, format == ExportFormat::Onnx);
  return Model(std::make_shared<const Module>(std::move(module)));
}

void write_onnx(const Model& model, const std::string& path, const OnnxOptions& options) {
  require<InputError>(options.opset >= onnx::kMinOpset && options.opset <= onnx::kMaxOpset,
                      "opset is {}, but must be from {} to {}.", options.opset, onnx::kMinOpset, onnx::kMaxOpset);
  const Module module = detail::exportable(model, ExportFormat::Onnx);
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
  litert::write(detail::exportable(model, ExportFormat::LiteRT), path);
}

}  // namespace kiln
