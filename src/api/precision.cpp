#include "kiln/precision.h"

#include <algorithm>
#include <cmath>
#include <sstream>

#include "api/program_parts.h"
#include "core/elements.h"
#include "engine/cpu/backend.h"
#include "passes/imported_quantization.h"
#include "passes/passes.h"
#include "passes/quantize.h"

namespace kiln {
namespace {

const std::string kPrecisionKey = "kiln:precision";
const std::string kErrorKey = "kiln:precision_error";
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

// Calls on a copy of a program, whose state goes on from one to the next as it will in use.
class Trial {
 public:
  Trial(const Program& program, const std::string& method) : original_(program), method_(method), copy_(fresh()) {}

  std::vector<Tensor> run(const Batch& batch) {
    Batch inputs;
    for (const Tensor& input : batch) inputs.push_back(input.clone());
    try {
      return copy_.run(method_, inputs);
    } catch (const InputError&) {  // a cache may be full
      copy_ = fresh();
      return copy_.run(method_, inputs);
    }
  }

 private:
  Program fresh() const {
    Program copy = original_.clone();
    copy.keep_seed();
    return copy;
  }

  const Program& original_;
  const std::string& method_;
  Program copy_;
};

PrecisionError measure(const Program& reduced, const Program& original, const std::string& method,
                       const std::vector<Batch>& batches) {
  std::map<size_t, Differences> results;
  Trial ours(reduced, method);
  Trial theirs(original, method);
  for (const Batch& batch : batches) {
    const std::vector<Tensor> expected = theirs.run(batch);
    const std::vector<Tensor> got = ours.run(batch);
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
  return error;
}

Program reduce_precision(const Program& program, const PrecisionOptions& options) {
  const Format format = detail::format_of(options.precision);
  require<InputError>(options.calibration.empty() || info(format).is_integer(),
                      "Calibration applies only to int8 and int4, but the precision is {}.",
                      name_of(options.precision));
  // A model that came quantised may still have layers in floats.
  const Precision present = detail::precision_of(detail::ProgramParts::of(program).engine->outline());
  if (options.precision == present && options.calibration.empty()) return program;
  require<InputError>(present == Precision::Float32,
                      "This program is already {}. Compile the model itself for another precision or calibration.",
                      name_of(present));
  const RunOptions run = program.options();
  Module module = detail::module_of(program);
  for (Method& method : module.methods) method.graph = widen_halves(method.graph);
  Calibration calibration;
  if (!options.calibration.empty())
    calibration = calibrate(module, detail::ProgramParts::of(program).engine->method_index(options.method),
                            options.calibration, run);
  const int64_t changed =
      format == Format::Float32 ? 0 : quantize(module, format, calibration, ThreadPool(program.threads()));
  if (changed == 0 && options.precision == precision_of(program)) return program;
  require<InputError>(changed > 0 || !info(format).is_integer(),
                      "{} would change nothing: the program has no matrix product, convolution or embedding "
                      "with fixed, finite weights and at least 16 inputs.",
                      name_of(options.precision));
  if (as_float(format) == Format::BFloat16) narrow_caches(module);
  detail::set_precision(module, options.precision);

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
