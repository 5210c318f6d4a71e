#pragma once

#include <map>

#include "kiln/export.h"

namespace kiln::detail {

/// Gathers, call by call, how far a program's results are from those that were expected.
class ErrorMeter {
 public:
  void add(const std::vector<Tensor>& got, const std::vector<Tensor>& expected);
  /// Whether any result was in floating point. No others are compared.
  bool has_seen_floats() const { return !results_.empty(); }
  PrecisionError error() const;

 private:
  struct Differences {
    double largest = 0;
    double largest_expected = 0;
    double squares = 0;
    double expected_squares = 0;
    int64_t rows = 0;
    int64_t agreeing_rows = 0;

    void add(const Tensor& got, const Tensor& expected);
  };

  std::map<size_t, Differences> results_;
  int64_t batches_ = 0;
};

/// Calls on a copy of a program, whose state goes on from one to the next as it will in use.
class Trial {
 public:
  Trial(Program program, std::string method)
      : original_(std::move(program)), method_(std::move(method)), copy_(fresh()) {}

  std::vector<Tensor> run(const Batch& batch);

 private:
  Program fresh() const;

  Program original_;
  std::string method_;
  Program copy_;
};

/// On the engine, or with `formats` the worst of what files in those compute.
ErrorMeter measure(const Module& reduced, const Program& original, const std::string& method,
                   std::span<const Batch> batches, std::span<const ExportFormat> formats);

}  // namespace kiln::detail
