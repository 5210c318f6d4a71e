#include "kiln/executorch.h"

#include "api/exportable.h"
#include "export/executorch/executorch.h"
#include "formats/executorch/listing.h"

namespace kiln {

void write_executorch(const Model& model, const std::string& path, const ExecuTorchOptions& options) {
  pte::write_program(
      executorch::translate(detail::exportable(model, ExportFormat::ExecuTorch),
                            {options.xnnpack, options.plan_inputs, options.plan_outputs, options.on_stage}),
      path);
}

bool is_executorch_file(const std::string& path) { return pte::is_program(path); }

std::string summarize_executorch(const std::string& path) { return summary_of(pte::read_program(path)); }

std::string list_executorch(const std::string& path) {
  std::string text;
  for (const pte::Method& method : pte::read_program(path).methods) text += to_text(method);
  return text;
}

}  // namespace kiln
