#include "kiln/precision.h"

#include <algorithm>
#include <functional>
#include <sstream>

#include "api/accuracy_budget.h"
#include "api/precision_error.h"
#include "api/program_parts.h"
#include "engine/cpu/backend.h"
#include "formats/json.h"
#include "ir/rewrite.h"
#include "kiln/export.h"
#include "passes/branches.h"
#include "passes/imported_quantization.h"
#include "passes/passes.h"
#include "passes/quantize.h"

namespace kiln {
namespace {

const std::string kPrecisionKey = "kiln:precision";
const std::string kErrorKey = "kiln:precision_error";
const std::string kBudgetKey = "kiln:precision_budget";
// In the order of `Precision`.
constexpr std::pair<std::string_view, Format> kPrecisions[] = {{"fp32", Format::Float32},   {"bf16", Format::BFloat16},
                                                               {"int8", Format::Int8},      {"int4", Format::Int4},
                                                               {"bf16x3", Format::Float32}, {"fp16", Format::Float16}};

Calibration calibrate(Module module, size_t index, const std::vector<Batch>& batches, const RunOptions& options) {
  Method method = module.methods[index];
  RangeProbe probe = probe_ranges(method.graph);
  method.graph = std::move(probe.graph);
  method.output_names.assign(method.graph.outputs.size(), "range");
  module.methods = {method};
  const State state = module.state;
  const auto engine = detail::make_engine(std::move(module), options);
  const engine::StateValues values = engine->adopt(state);

  Calibration calibration{index};
  for (size_t number = 0; number < batches.size(); ++number) {
    require<InputError>(std::ranges::count(batches[number], 0, &Tensor::size) == 0,
                        "Calibration batch {} is empty, so it gives no range.", number);
    require<InputError>(calibration.add(probe, engine->run(0, batches[number], values)),
                        "Calibration batch {} brings a NaN or an infinity to a layer, so it gives no range.", number);
  }
  return calibration;
}

void record(const PrecisionError& error, std::optional<double> budget, std::map<std::string, std::string>& metadata) {
  constexpr double kMost = 1e300;  // stands for infinity, which a stream cannot read
  metadata[kErrorKey] = message("{} {} {} {}", std::min(error.largest, kMost), std::min(error.rms, kMost),
                                error.agreement, error.batches);
  if (budget) metadata[kBudgetKey] = write_json({{"max_error", real_to_json(*budget)}, {"wider", error.wider}});
}

void check_budget(const PrecisionOptions& options) {
  if (!options.max_error) return;
  require<InputError>(*options.max_error > 0, "max_error is {}, but must be above zero.", *options.max_error);
  require<InputError>(options.calibration.size() >= 2,
                      "max_error needs at least two calibration batches, so that one can be held out, but has {}.",
                      options.calibration.size());
}

}  // namespace

std::string_view name_of(Precision precision) { return kPrecisions[static_cast<size_t>(precision)].first; }

Format detail::format_of(Precision precision) { return kPrecisions[static_cast<size_t>(precision)].second; }

Precision precision_named(std::string_view name) {
  const auto* found = std::ranges::find_if(kPrecisions, [&](const auto& entry) { return entry.first == name; });
  require<UnsupportedError>(found != std::end(kPrecisions),
                            "precision is '{}', but must be 'fp32', 'bf16x3', 'bf16', 'fp16', 'int8' or 'int4'.", name);
  return static_cast<Precision>(found - kPrecisions);
}

Precision detail::precision_of(const Module& module) {
  const auto found = module.metadata.find(kPrecisionKey);
  return found == module.metadata.end() ? Precision::Float32 : precision_named(found->second);
}

void detail::set_precision(Module& module, Precision precision) {
  module.metadata.erase(kPrecisionKey);
  if (precision != Precision::Float32) module.metadata[kPrecisionKey] = name_of(precision);
}

Precision precision_of(const Program& program) {
  const Module& module = detail::ProgramParts::of(program).engine->outline();
  const std::optional<Format> imported =
      module.metadata.contains(kPrecisionKey) ? std::nullopt : integer_format_of(module);
  return imported ? precision_named(to_text(*imported)) : detail::precision_of(module);
}

std::optional<PrecisionError> precision_error_of(const Program& program) {
  const auto found = program.metadata().find(kErrorKey);
  if (found == program.metadata().end()) return std::nullopt;
  std::istringstream text(found->second);
  text.imbue(std::locale::classic());
  PrecisionError error;
  text >> error.largest >> error.rms >> error.agreement >> error.batches;
  require<FileError>(!text.fail(), "The program's record of its error is damaged.");
  if (!program.metadata().contains(kBudgetKey)) return error;
  try {
    const Json budget = parse_json(program.metadata().at(kBudgetKey));
    error.max_error = real_from_json(budget.at("max_error"));
    budget.at("wider").get_to(error.wider);
  } catch (const Json::exception&) {
    fail<FileError>("The program's record of its accuracy budget is damaged.");
  }
  return error;
}

Program reduce_precision(const Program& program, const PrecisionOptions& options) {
  return reduce_precision(program, options, {});
}

Program reduce_precision(const Program& program, const PrecisionOptions& options,
                         std::span<const ExportFormat> formats) {
  const Format format = detail::format_of(options.precision);
  require<InputError>(options.calibration.empty() || info(format).is_integer(),
                      "Calibration applies only to int8 and int4, but the precision is {}.",
                      name_of(options.precision));
  check_budget(options);
  // A model that came quantised may still have layers in floats.
  const Precision present = detail::precision_of(detail::ProgramParts::of(program).engine->outline());
  if (options.precision == present && options.calibration.empty()) return program;
  require<InputError>(present == Precision::Float32,
                      "This program is already {}. Compile the model itself for another precision or calibration.",
                      name_of(present));
  const RunOptions run = program.options();
  Module module = detail::module_of(program);
  // A recurrent layer's kernel has no narrow weights, but its steps do once they are written out.
  const auto stays_whole = [](const Node& node) {
    return node.op != Op::Recurrence || !node.type.shape[1].is_constant();
  };
  for (Method& method : module.methods) {
    if (!std::ranges::all_of(method.graph.nodes(), stays_whole))
      method.graph = remove_dead_nodes(merge_duplicates(simplify(expand_composites(method.graph, stays_whole))));
    method.graph = widen_halves(method.graph);
    if (format != Format::Float32) method.graph = sink_constants_into_branches(method.graph);
  }
  Calibration calibration;
  if (!options.calibration.empty()) {
    calibration =
        calibrate(module, detail::ProgramParts::of(program).engine->method_index(options.method),
                  options.max_error ? detail::SplitBatches(options.calibration).tuning : options.calibration, run);
  }
  const auto narrowed = [&](Module copy, const WiderWeights& wider) {
    const int64_t changed =
        format == Format::Float32 ? 0 : quantize(copy, format, calibration, ThreadPool(program.threads()), wider);
    const std::optional<Format> narrowest = integer_format_of(copy);
    require<InputError>(changed > 0 || !info(format).is_integer() || narrowest == format,
                        "{} would change nothing: the program has no matrix product, convolution or embedding "
                        "with fixed, finite weights and at least 16 inputs.",
                        name_of(options.precision));
    if (as_float(format) == Format::BFloat16) narrow_caches(copy);
    detail::set_precision(copy, !wider.empty() && narrowest == Format::Int8 ? Precision::Int8 : options.precision);
    return copy;
  };
  detail::Reduced reduced;
  if (options.max_error) {
    reduced = detail::within_budget(program, module, calibration, options, std::bind_front(narrowed, std::cref(module)),
                                    formats);
  } else {
    reduced.module = narrowed(std::move(module), {});
    constexpr size_t kExportBatches = 2;
    std::span batches(options.calibration.empty() ? options.examples : options.calibration);
    if (!formats.empty()) batches = batches.last(std::min(batches.size(), kExportBatches));
    if (!batches.empty())
      reduced.error = detail::measure(reduced.module, program, options.method, batches, formats).error();
  }
  if (reduced.error) record(*reduced.error, options.max_error, reduced.module.metadata);
  return detail::make_program(std::move(reduced.module), run);
}

bool has_bf16_products() {
  return engine::cpu::gains_from(Format::BFloat16, {&kernels::default_instruction_set(), ThreadPool(1)});
}

}  // namespace kiln
