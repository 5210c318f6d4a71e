#include "kiln/executorch.h"

#include "api/exportable.h"
#include "api/program_parts.h"
#include "engine/rewrites/kv_cache.h"
#include "engine/rewrites/rewrites.h"
#include "export/executorch/executorch.h"
#include "formats/executorch/listing.h"

namespace kiln {

void write_executorch(const Model& model, const std::string& path, const ExecuTorchOptions& options) {
  const Precision precision = detail::precision_of(model.module());
  require<UnsupportedError>(precision != Precision::BFloat16,
                            "XNNPACK has no layers of float32 with bf16 weights. For 16 bits, use the precision fp16.");
  require<UnsupportedError>(options.xnnpack || precision != Precision::Float16,
                            "Only XNNPACK has layers of float32 with fp16 weights, so leave out delegate=None.");
  Module module = detail::with_interface(detail::exportable(model, ExportFormat::ExecuTorch), model);
  for (Method& method : module.methods) {
    if (options.xnnpack && engine::updates_a_cache(method.graph))
      method.graph = engine::share_grouped_heads(method.graph);
  }
  pte::write_program(executorch::translate(std::move(module), {options.xnnpack, options.plan_inputs,
                                                               options.plan_outputs, options.on_stage}),
                     path);
}

bool is_executorch_file(const std::string& path) { return pte::is_program(path); }

std::string summarize_executorch(const std::string& path) { return summary_of(pte::read_program(path)); }

std::string list_executorch(const std::string& path) {
  std::string text;
  for (const pte::Method& method : pte::read_program(path).methods) {
    if (method.name != pte::kMetadataMethod) text += to_text(method);
  }
  return text;
}

}  // namespace kiln
