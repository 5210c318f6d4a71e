#include "api/importing.h"

#include "api/program_parts.h"
#include "formats/kiln_file.h"
#include "import/executorch/executorch.h"
#include "import/pt2/exported.h"
#include "ir/printer.h"

namespace kiln::detail {
namespace {

Module with_metadata(Module module, const CompileOptions& options) {
  for (const auto& [key, value] : options.metadata) {
    check_metadata_key(key);
    module.metadata[key] = value;
  }
  return module;
}

Module import_sources(const std::vector<ExportedSource>& sources, const CompileOptions& options) {
  make_engine({}, options.run);  // refuse a bad setting before the long work
  Module module = with_metadata(import_exported(sources, options.seed), options);
  observer_for(options)("import", module);
  return module;
}

ExportedWeight checked(const std::string& name, const BorrowedWeight& weight, const std::shared_ptr<void>& owner) {
  require<InputError>(weight.strides.size() == weight.shape.size(), "The weight '{}' needs one stride for each axis.",
                      name);
  auto* data = static_cast<std::byte*>(const_cast<void*>(weight.data));  // a Module's tensors are only read
  const bool is_kept = owner && reinterpret_cast<uintptr_t>(data) % size_of(weight.dtype) == 0;
  return {weight.dtype, weight.shape, weight.strides, data,
          is_kept ? std::shared_ptr<std::byte>(owner, data) : nullptr};
}

Module import_pt2(const std::string& path, const CompileOptions& options) {
  require<FileError>(
      kind_of_file(path) == FileKind::Zip,
      "'{}' is not a .pt2 or .kiln file, nor an ExecuTorch program. Make one with torch.export.save or Program.save.",
      path);
  try {
    return import_sources({read_pt2(path)}, options);
  } catch (const CaptureError& error) {
    fail<FileError>("'{}' is damaged. {}", path, error.what());
  }
}

Module import_pte(const std::string& path, const CompileOptions& options) {
  const pte::Program program = pte::read_program(path);
  try {
    return pte::import_program(program, options.seed);
  } catch (const FileError& error) {
    fail<FileError>("'{}' is damaged: {}.", path, error.what());
  }
}

}  // namespace

StageObserver observer_for(const CompileOptions& options) {
  return [&options](std::string_view stage, const Module& module) {
    if (options.on_stage) options.on_stage(std::string(stage), [&] { return to_text(module); });
  };
}

Module import_methods(const std::vector<ExportedMethod>& methods, const CompileOptions& options,
                      const std::shared_ptr<void>& owner) {
  std::vector<ExportedSource> sources;
  for (const ExportedMethod& method : methods) {
    sources.push_back({method.name, method.json, {}, method.symbol_names, method.positional_parameters});
    for (const auto& [name, weight] : method.weights) sources.back().weights[name] = checked(name, weight, owner);
  }
  return import_sources(sources, options);
}

Module import_file(const std::string& path, const CompileOptions& options) {
  const bool is_kiln = kind_of_file(path) == FileKind::Kiln;
  if (!is_kiln && !pte::is_program(path)) return import_pt2(path, options);
  Module module = with_metadata(is_kiln ? load_kiln_file(path) : import_pte(path, options), options);
  if (options.seed >= 0 && module.state.contains(kRandomState))
    module.state.at(kRandomState).value = random_state(options.seed);
  observer_for(options)("load", module);
  return module;
}

}  // namespace kiln::detail
