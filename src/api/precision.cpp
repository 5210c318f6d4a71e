#include "kiln/precision.h"

#include <algorithm>
#include <cmath>
#include <sstream>

#include "api/program_parts.h"
#include "core/elements.h"
#include "engine/cpu/backend.h"
#include "passes/quantize.h"

namespace kiln {
namespace {

const std::string kPrecisionKey = "kiln:precision";
const std::string kErrorKey = "kiln:precision_error";
// In the order of `Precision`.
constexpr std::pair<std::string_view, Format> kPrecisions[] = {
    {"fp32", Format::Float32}, {"bf16", Format::BFloat16}, {"int8", Format::Int8}, {"int4", Format::Int4}};

Calibration calibrate(const Program& program, const PrecisionOptions& options) {
  const engine::Engine& original = *detail::ProgramParts::of(program).engine;
  Module module = detail::module_of(program);
  Method method = module.methods[original.method_index(options.method)];
  RangeProbe probe = probe_ranges(method.graph);
  method.graph = std::move(probe.graph);
  method.output_names.assign(method.graph.outputs.size(), "range");
  module.methods = {method};
  const State state = module.state;
  const auto engine = detail::make_engine(std::move(module), program.options());
  const engine::StateValues values = engine->adopt(state);

  Calibration calibration;
  for (size_t number = 0; number < options.calibration.size(); ++number) {
    const std::vector<Tensor> rows = engine->run(0, options.calibration[number], values);
    require<InputError>(std::ranges::all_of(rows, all_finite),
                        "Calibration batch {} brings a NaN or an infinity to a layer, so it gives no range.", number);
    for (size_t i = 0; i < probe.keys.size(); ++i) {
      const auto row = [&](size_t which) { return elements_of<float>(rows[4 * i + which]); };
      const ChannelRanges seen{row(0), row(1), row(2), row(3)};
      const auto [entry, is_new] = calibration.try_emplace(probe.keys[i], seen);
      if (!is_new) entry->second.merge(seen);
    }
  }
  return calibration;
}

// One result's differences, gathered over the batches.
struct Differences {
  double largest = 0;
  double largest_expected = 0;
  double squares = 0;
  double expected_squares = 0;
  int64_t rows = 0;
  int64_t agreeing_rows = 0;

  void add(const Tensor& got, const Tensor& expected) {
    if (got.shape() != expected.shape()) {
      largest = squares = HUGE_VAL;
      return;
    }
    const std::vector<double> ours = elements_of<double>(got);
    const std::vector<double> theirs = elements_of<double>(expected);
    for (size_t i = 0; i < ours.size(); ++i) {
      if (!std::isfinite(theirs[i])) continue;
      const double difference = std::isfinite(ours[i]) ? std::fabs(ours[i] - theirs[i]) : HUGE_VAL;
      largest = std::max(largest, difference);
      largest_expected = std::max(largest_expected, std::fabs(theirs[i]));
      squares += difference * difference;
      expected_squares += theirs[i] * theirs[i];
    }
    const size_t length = got.rank() > 0 ? got.shape().back() : 1;
    for (size_t first = 0; first < ours.size(); first += length, ++rows) {
      const auto best = [&](const std::vector<double>& values) {
        return std::max_element(&values[first], &values[first] + length) - &values[first];
      };
      agreeing_rows += best(ours) == best(theirs) ? 1 : 0;
    }
  }
};

double ratio(double part, double whole) { return whole > 0 ? part / whole : part; }

// Each call starts from the programs' present state, and changes neither that nor the batch.
PrecisionError measure(const Program& reduced, const Program& original, const std::string& method,
                       const std::vector<Batch>& batches) {
  std::map<size_t, Differences> results;
  for (const Batch& batch : batches) {
    const auto run = [&](const Program& program) {
      Batch copy;
      for (const Tensor& input : batch) copy.push_back(input.clone());
      const Program fresh = program.clone();
      fresh.keep_seed();
      return fresh.run(method, copy);
    };
    const std::vector<Tensor> expected = run(original);
    const std::vector<Tensor> got = run(reduced);
    for (size_t i = 0; i < got.size(); ++i) {
      if (is_floating(got[i].dtype())) results[i].add(got[i], expected[i]);
    }
  }
  PrecisionError error{.batches = std::ssize(batches)};
  for (const auto& [index, result] : results) {
    error.largest = std::max(error.largest, ratio(result.largest, result.largest_expected));
    error.rms = std::max(error.rms, std::sqrt(ratio(result.squares, result.expected_squares)));
    if (index == results.begin()->first && result.rows > 0)
      error.agreement = static_cast<double>(result.agreeing_rows) / static_cast<double>(result.rows);
  }
  return error;
}

}  // namespace

std::string_view name_of(Precision precision) { return kPrecisions[static_cast<size_t>(precision)].first; }

Format detail::format_of(Precision precision) { return kPrecisions[static_cast<size_t>(precision)].second; }

Precision precision_named(std::string_view name) {
  const auto* found = std::ranges::find_if(kPrecisions, [&](const auto& entry) { return entry.first == name; });
  require<UnsupportedError>(found != std::end(kPrecisions),
                            "precision is '{}', but must be 'fp32', 'bf16', 'int8' or 'int4'.", name);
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

const Module& detail::exportable(const Model& model) {
  const Module& module = model.module();
  require<UnsupportedError>(precision_of(module) == Precision::Float32,
                            "This program is {}, which only Kiln's engine runs. Export the model itself.",
                            name_of(precision_of(module)));
  return module;
}

Precision precision_of(const Program& program) {
  return detail::precision_of(detail::ProgramParts::of(program).engine->outline());
}

std::optional<PrecisionError> precision_error_of(const Program& program) {
  const auto found = program.metadata().find(kErrorKey);
  if (found == program.metadata().end()) return std::nullopt;
  std::istringstream text(found->second);
  text.imbue(std::locale::classic());
  PrecisionError error;
  text >> error.largest >> error.rms >> error.agreement >> error.batches;
  require<FileError>(!text.fail(), "The program's record of its error is damaged.");
  return error;
}

Program reduce_precision(const Program& program, const PrecisionOptions& options) {
  require<InputError>(options.calibration.empty() || options.precision == Precision::Int8,
                      "Calibration applies only to int8, but the precision is {}.", name_of(options.precision));
  const Precision present = precision_of(program);
  if (options.precision == present && options.calibration.empty()) return program;
  require<InputError>(present == Precision::Float32,
                      "This program is already {}. Compile the model itself for another precision or calibration.",
                      name_of(present));
  const Calibration calibration = options.calibration.empty() ? Calibration() : calibrate(program, options);
  Module module = detail::module_of(program);
  const Format format = detail::format_of(options.precision);
  const int64_t changed = quantize(module, format, calibration);
  require<InputError>(changed > 0 || !info(format).is_integer(),
                      "{} would change nothing: the program has no float32 matrix product, convolution or embedding "
                      "with fixed weights and at least 16 inputs.",
                      name_of(options.precision));
  detail::set_precision(module, options.precision);

  const RunOptions run = program.options();
  const std::vector<Batch>& batches = options.calibration.empty() ? options.examples : options.calibration;
  if (!batches.empty()) {
    const PrecisionError error = measure(detail::make_program(module, run), program, options.method, batches);
    constexpr double kMost = 1e300;  // stands for infinity, which a stream cannot read
    module.metadata[kErrorKey] = message("{} {} {} {}", std::min(error.largest, kMost), std::min(error.rms, kMost),
                                         error.agreement, error.batches);
  }
  return detail::make_program(std::move(module), run);
}

bool has_bf16_products() {
  return engine::cpu::gains_from(Format::BFloat16, {&kernels::default_instruction_set(), ThreadPool(1)});
}

}  // namespace kiln
