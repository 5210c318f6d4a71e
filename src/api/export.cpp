#include "kiln/export.h"

#include <algorithm>
#include <filesystem>

#include "api/exportable.h"
#include "api/program_parts.h"
#include "export/litert/litert.h"
#include "export/onnx/onnx.h"
#include "export/stablehlo/stablehlo.h"
#include "formats/json.h"
#include "passes/integer_regions.h"
#include "passes/quantize.h"

namespace kiln {
namespace {

// The files of the methods, in their order.
std::vector<std::filesystem::path> onnx_paths(const Module& module, const std::filesystem::path& path) {
  std::vector<std::filesystem::path> paths{path};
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
  const auto is_narrow = [](const Method& method) {
    return std::ranges::count(method.graph.nodes(), Op::Dequantize, &Node::op) > 0;
  };
  return std::ranges::any_of(model.module().methods, is_narrow);
}

Module detail::exportable(const Model& model, ExportFormat format) {
  Module module = model.module();
  if (precision_of(module) != Precision::Float32) widen_caches(module);
  for (Method& method : module.methods) method.graph = round_results(method.graph, integer_results_of(format));
  return module;
}

Model as_exported(const Model& model, ExportFormat format, double nudge) {
  Module module = detail::exportable(model, format);
  detail::set_precision(module, Precision::Float32);
  for (Method& method : module.methods) method.graph = nudge_roundings(method.graph, nudge);
  return Model(std::make_shared<const Module>(std::move(module)));
}

void write_onnx(const Model& model, const std::string& path, const OnnxOptions& options) {
  require<InputError>(options.opset >= onnx::kMinOpset && options.opset <= onnx::kMaxOpset,
                      "opset is {}, but must be from {} to {}.", options.opset, onnx::kMinOpset, onnx::kMaxOpset);
  const Module module = detail::exportable(model, ExportFormat::Onnx);
  const std::vector<std::filesystem::path> paths = onnx_paths(module, path);
  std::vector<onnx::Document> documents;
  Json files = Json::object();
  for (const Method& method : module.methods) {
    files[method.name] = paths[documents.size()].filename();
    documents.push_back(onnx::translate(method, module.state, options.opset));
  }
  for (size_t i = documents.size(); i-- > 0;) {
    onnx::Document& document = documents[i];
    Json state = Json::array();
    for (const onnx::Port& port : std::span(document.main.inputs).subspan(module.methods[i].input_names.size())) {
      state.push_back(document.names[port.slot]);
      if (!options.state_defaults) document.initializers.erase(port.slot);
    }
    document.metadata = module.metadata;
    if (!state.empty()) document.metadata["kiln:state"] = write_json(state);
    if (documents.size() > 1) document.metadata["kiln:files"] = write_json(files);
    onnx::save(document, paths[i], options.external_data);
  }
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
