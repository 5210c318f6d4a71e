#include "kiln/compile.h"

#include "api/checkpoint.h"
#include "api/importing.h"
#include "api/program_parts.h"
#include "formats/kiln_file.h"
#include "import/pt2/exported.h"

namespace kiln {
namespace {

using detail::import_file;
using detail::import_methods;
using detail::observer_for;

Program program_of(Module module, const CompileOptions& options) {
  Program program = detail::finish_for_inference(std::move(module), options.run, observer_for(options));
  if (options.on_stage) options.on_stage("plan", [text = program.plan_text()] { return text; });
  return program;
}

}  // namespace

Program compile(const std::vector<ExportedMethod>& methods, const CompileOptions& options) {
  return program_of(import_methods(methods, options), options);
}

Program compile_file(const std::string& path, const CompileOptions& options) {
  Module module = import_file(path, options);
  if (kind_of_file(path) != FileKind::Kiln) return program_of(std::move(module), options);
  if (detail::is_checkpoint(module)) return program_of(detail::prediction_module(std::move(module)), options);
  return detail::make_program(std::move(module), options.run);
}

std::vector<std::string> supported_operators() { return imported_operators(); }

void set_decomposer(Decomposer function) { decomposer() = std::move(function); }

}  // namespace kiln
