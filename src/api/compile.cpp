#include "kiln/compile.h"

#include "api/front_end.h"
#include "api/program_parts.h"
#include "formats/kiln_file.h"
#include "import/exported.h"
#include "ir/printer.h"

namespace kiln {
namespace {

Module import_sources(const std::vector<ExportedSource>& sources, const CompileOptions& options) {
  detail::settings_for(options.run);  // refuse a bad setting before the long work
  Module module = import_exported(sources, options.seed);
  module.metadata = options.metadata;
  detail::observer_for(options)("import", module);
  return module;
}

}  // namespace

StageObserver detail::observer_for(const CompileOptions& options) {
  return [&options](std::string_view stage, const Module& module) {
    if (options.on_stage) options.on_stage(std::string(stage), [&] { return to_text(module); });
  };
}

Module detail::import_methods(const std::vector<ExportedMethod>& methods, const CompileOptions& options) {
  std::vector<ExportedSource> sources;
  for (const ExportedMethod& method : methods) {
    sources.push_back({method.name, method.json, {}, method.symbol_names, method.positional_parameters});
    for (const auto& [name, weight] : method.weights) {
      require<InputError>(weight.strides.size() == weight.shape.size(),
                          "The weight '{}' needs one stride for each axis.", name);
      sources.back().weights[name] = {weight.dtype, weight.shape, weight.strides,
                                      static_cast<const std::byte*>(weight.data), nullptr};
    }
  }
  return import_sources(sources, options);
}

Module detail::import_pt2(const std::string& path, const CompileOptions& options) {
  require<FileError>(kind_of_file(path) == FileKind::Zip,
                     "'{}' is not a .pt2 or .kiln file. Make one with torch.export.save or Program.save.", path);
  try {
    return import_sources({read_pt2(path)}, options);
  } catch (const CaptureError& error) {
    fail<FileError>("'{}' is damaged. {}", path, error.what());
  }
}

Program detail::finish_for_inference(Module module, const CompileOptions& options) {
  module = freeze(std::move(module));
  optimize(module, observer_for(options));
  Program program = make_program(std::move(module), options.run);
  if (options.on_stage) options.on_stage("plan", [text = program.plan_text()] { return text; });
  return program;
}

Program compile(const std::vector<ExportedMethod>& methods, const CompileOptions& options) {
  return detail::finish_for_inference(detail::import_methods(methods, options), options);
}

Program compile_file(const std::string& path, const CompileOptions& options) {
  if (kind_of_file(path) != FileKind::Kiln)
    return detail::finish_for_inference(detail::import_pt2(path, options), options);
  Module module = load_kiln_file(path);
  for (const auto& [key, value] : options.metadata) module.metadata[key] = value;
  detail::observer_for(options)("load", module);
  return detail::make_program(std::move(module), options.run);
}

std::vector<std::string> supported_operators() { return imported_operators(); }

}  // namespace kiln
