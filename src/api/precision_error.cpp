#include "api/precision_error.h"

#include <algorithm>
#include <cmath>

#include "api/program_parts.h"
#include "core/elements.h"

namespace kiln::detail {
namespace {

double ratio(double part, double whole) { return whole > 0 ? part / whole : part; }

}  // namespace

void ErrorMeter::Differences::add(const Tensor& got, const Tensor& expected) {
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

void ErrorMeter::add(const std::vector<Tensor>& got, const std::vector<Tensor>& expected) {
  ++batches_;
  for (size_t i = 0; i < got.size(); ++i) {
    if (is_floating(got[i].dtype())) results_[i].add(got[i], expected[i]);
  }
}

PrecisionError ErrorMeter::error() const {
  PrecisionError error{.batches = batches_};
  for (const auto& [index, result] : results_) {
    error.largest = std::max(error.largest, ratio(result.largest, result.largest_expected));
    error.rms = std::max(error.rms, std::sqrt(ratio(result.squares, result.expected_squares)));
    if (index == results_.begin()->first && result.rows > 0)
      error.agreement = static_cast<double>(result.agreeing_rows) / static_cast<double>(result.rows);
  }
  return error;
}

std::vector<Tensor> Trial::run(const Batch& batch) {
  Batch inputs;
  for (const Tensor& input : batch) inputs.push_back(input.clone());
  try {
    return copy_.run(method_, inputs);
  } catch (const InputError&) {  // a cache may be full
    copy_ = fresh();
    return copy_.run(method_, inputs);
  }
}

Program Trial::fresh() const {
  Program copy = original_.clone();
  copy.keep_seed();
  return copy;
}

ErrorMeter measure(const Module& reduced, const Program& original, const std::string& method,
                   std::span<const Batch> batches, std::span<const ExportFormat> formats) {
  const auto meter_of = [&](Module module) {
    const Program program = make_program(std::move(module), original.options());
    ErrorMeter meter;
    Trial ours(program, method);
    Trial theirs(original, method);
    for (const Batch& batch : batches) meter.add(ours.run(batch), theirs.run(batch));
    return meter;
  };
  if (formats.empty()) return meter_of(reduced);
  // Too small to move a threshold, but layers then round their inputs as other runtimes do.
  constexpr double kNudge = 1e-9;
  const Model model(std::make_shared<const Module>(reduced));
  std::vector<ErrorMeter> meters;
  for (const ExportFormat format : formats) meters.push_back(meter_of(as_exported(model, format, kNudge).module()));
  return std::ranges::max(meters, {},
                          [](const ErrorMeter& meter) { return std::max(meter.error().rms, meter.error().largest); });
}

}  // namespace kiln::detail
