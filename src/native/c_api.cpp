#include <algorithm>
#include <cstring>
#include <deque>

#include "kiln/generate.h"
#include "kiln/kiln.h"
#include "kiln/trainer.h"

namespace {

using kiln::InputError;
using kiln::Tensor;

static_assert(static_cast<int>(kiln::DType::Float64) == KILN_FLOAT64);

// A fixed buffer, so that running out of memory can be reported too.
thread_local char last_error[4096];

// The C form of some methods, with all that it points to.
class Descriptions {
 public:
  explicit Descriptions(std::vector<kiln::MethodSpec> specs) : specs_(std::move(specs)) {
    for (const kiln::MethodSpec& spec : specs_) {
      methods_.push_back(
          {spec.name.c_str(), spec.inputs.size(), describe(spec.inputs), spec.outputs.size(), describe(spec.outputs)});
    }
  }

  const kiln_method* at(size_t index) const { return index < methods_.size() ? &methods_[index] : nullptr; }

 private:
  const kiln_tensor_spec* describe(const std::vector<kiln::TensorSpec>& specs) {
    std::vector<kiln_tensor_spec>& list = tensors_.emplace_back();
    for (const kiln::TensorSpec& spec : specs) {
      kiln::Sizes& least = bounds_.emplace_back();
      kiln::Sizes& most = bounds_.emplace_back();
      for (const kiln::DynamicSize& size : spec.shape) {
        least.push_back(size.min);
        most.push_back(size.max.value_or(INT64_MAX));
      }
      list.push_back({spec.name.c_str(), static_cast<int32_t>(spec.dtype), static_cast<int32_t>(least.size()),
                      least.data(), most.data()});
    }
    return list.data();
  }

  std::vector<kiln::MethodSpec> specs_;
  std::deque<kiln::Sizes> bounds_;
  std::deque<std::vector<kiln_tensor_spec>> tensors_;
  std::vector<kiln_method> methods_;
};

kiln_status failure(kiln_status status, const char* text) noexcept {
  std::strncpy(last_error, text, sizeof last_error - 1);
  return status;
}

template <class Body>
kiln_status guarded(Body body) noexcept {
  try {
    body();
    return KILN_OK;
  } catch (const InputError& error) {
    return failure(KILN_INPUT_ERROR, error.what());
  } catch (const kiln::FileError& error) {
    return failure(KILN_FILE_ERROR, error.what());
  } catch (const kiln::UnsupportedError& error) {
    return failure(KILN_UNSUPPORTED, error.what());
  } catch (const std::exception& error) {
    return failure(KILN_OTHER_ERROR, error.what());
  } catch (...) {
    return failure(KILN_OTHER_ERROR, "An unknown error occurred.");
  }
}

template <class T>
T* given(T* pointer, const char* name) {
  if (pointer == nullptr) throw InputError(std::string("The argument '") + name + "' is null.");
  return pointer;
}

template <class Handle, class Make>
kiln_status create(Handle** handle, Make make) noexcept {
  return guarded([&] {
    *given(handle, "for the result") = nullptr;
    *handle = new Handle(make());  // NOLINT(bugprone-unhandled-exception-at-new): guarded has it
  });
}

kiln::RunOptions options_of(int threads, unsigned flags) {
  if (flags > (KILN_NO_WINOGRAD | KILN_LOW_MEMORY))
    throw InputError("The flags have a bit that this release of Kiln lacks.");
  return {threads, (flags & KILN_NO_WINOGRAD) == 0, (flags & KILN_LOW_MEMORY) != 0};
}

Tensor borrowed(const kiln_tensor& input, size_t index) {
  const auto check = [&](bool holds, const char* fault) {
    if (!holds) throw InputError("Input " + std::to_string(index) + " has " + fault + ".");
  };
  check(input.dtype >= KILN_BOOL && input.dtype <= KILN_FLOAT64, "an unknown dtype");
  check(input.rank >= 0 && input.rank <= kiln::kMaxRank, "a rank outside 0 to 16");
  check(input.rank == 0 || input.shape != nullptr, "a null shape");
  const auto dtype = static_cast<kiln::DType>(input.dtype);
  const kiln::Sizes shape(input.shape, input.shape + input.rank);
  check(std::ranges::none_of(shape, [](int64_t size) { return size < 0; }), "a negative size");
  if (kiln::element_count(shape) == 0) return Tensor::empty(dtype, shape);
  check(input.data != nullptr, "null data");
  check(reinterpret_cast<uintptr_t>(input.data) % kiln::size_of(dtype) == 0,
        "data that is not aligned to its elements");
  return Tensor::borrow(dtype, shape, input.data);
}

std::vector<Tensor> borrowed(const kiln_tensor* inputs, size_t count) {
  std::vector<Tensor> tensors;
  for (size_t i = 0; i < count; ++i) tensors.push_back(borrowed(given(inputs, "inputs")[i], i));
  return tensors;
}

kiln::GenerationRequest request_of(const kiln_generation_request& from) {
  kiln::GenerationRequest request{borrowed(*given(from.input, "input"), 0)};
  if (from.attention_mask != nullptr) request.attention_mask = borrowed(*from.attention_mask, 1);
  if (from.decoder_input_ids != nullptr) request.decoder_input_ids = borrowed(*from.decoder_input_ids, 2);
  if (from.options != nullptr) request.options = from.options;
  if (from.callback != nullptr)
    request.callback = [from](int64_t row, int64_t token) { return from.callback(from.context, row, token) != 0; };
  return request;
}

std::vector<Tensor> tensors_of(const kiln::Generation& generation) {
  const Tensor counts = Tensor::empty(kiln::DType::Int64, {std::ssize(generation.new_tokens)});
  std::ranges::transform(generation.new_tokens, counts.data<int64_t>(), std::ranges::ssize);
  std::vector<double> table;
  for (size_t row = 0; row < generation.segments.size(); ++row) {
    for (const auto& [start, end, tokens] : generation.segments[row])
      table.insert(table.end(), {static_cast<double>(row), start, end, static_cast<double>(tokens.size())});
  }
  const Tensor segments = Tensor::empty(kiln::DType::Float64, {std::ssize(table) / 4, 4});
  std::ranges::copy(table, segments.data<double>());
  return {generation.sequences, counts, segments};
}

}  // namespace

struct kiln_program {
  explicit kiln_program(kiln::Program from) : program(std::move(from)), methods(program.methods()) {}
  kiln::Program program;
  Descriptions methods;
};

struct kiln_trainer {
  explicit kiln_trainer(kiln::Trainer from) : trainer(std::move(from)), methods(trainer.methods()) {}
  kiln::Trainer trainer;
  Descriptions methods;
};

struct kiln_results {
  explicit kiln_results(std::vector<Tensor> from) : owned(std::move(from)) {
    for (const Tensor& tensor : owned)
      views.push_back({static_cast<int32_t>(tensor.dtype()), tensor.rank(), tensor.shape().data(), tensor.bytes()});
  }
  std::vector<Tensor> owned;
  std::vector<kiln_tensor> views;
};

const char* kiln_last_error() { return last_error; }

size_t kiln_results_count(const kiln_results* results) { return results != nullptr ? results->views.size() : 0; }

const kiln_tensor* kiln_results_at(const kiln_results* results, size_t index) {
  return index < kiln_results_count(results) ? &results->views[index] : nullptr;
}

void kiln_results_free(kiln_results* results) { delete results; }

kiln_status kiln_program_load(const char* path, int threads, unsigned flags, kiln_program** program) {
  return create(program, [&] { return kiln::Program::load(given(path, "path"), options_of(threads, flags)); });
}

kiln_status kiln_program_save(const kiln_program* program, const char* path) {
  return guarded([&] { given(program, "program")->program.save(given(path, "path")); });
}

kiln_status kiln_program_run(const kiln_program* program, const char* method, const kiln_tensor* inputs,
                             size_t input_count, kiln_results** results) {
  return create(results, [&] {
    return given(program, "program")
        ->program.run(method != nullptr ? method : "forward", borrowed(inputs, input_count));
  });
}

kiln_status kiln_program_generate(const kiln_program* program, const kiln_generation_request* request,
                                  kiln_results** results) {
  return create(results, [&] {
    return tensors_of(kiln::generate(given(program, "program")->program, request_of(*given(request, "request"))));
  });
}

kiln_status kiln_program_clone(const kiln_program* program, kiln_program** clone) {
  return create(clone, [&] { return given(program, "program")->program.clone(); });
}

kiln_status kiln_program_reset_state(const kiln_program* program) {
  return guarded([&] { given(program, "program")->program.reset_state(); });
}

const kiln_method* kiln_program_method(const kiln_program* program, size_t index) {
  return program != nullptr ? program->methods.at(index) : nullptr;
}

const char* kiln_program_metadata(const kiln_program* program, const char* key) {
  if (program == nullptr || key == nullptr) return nullptr;
  for (const auto& [name, value] : program->program.metadata()) {
    if (name == key) return value.c_str();
  }
  return nullptr;
}

void kiln_program_free(kiln_program* program) { delete program; }

kiln_status kiln_trainer_load(const char* path, int threads, unsigned flags, kiln_trainer** trainer) {
  return create(trainer, [&] { return kiln::Trainer::load(given(path, "path"), options_of(threads, flags)); });
}

kiln_status kiln_trainer_save(const kiln_trainer* trainer, const char* path) {
  return guarded([&] { given(trainer, "trainer")->trainer.save(given(path, "path")); });
}

kiln_status kiln_trainer_step(const kiln_trainer* trainer, const kiln_tensor* inputs, size_t input_count,
                              kiln_results** results) {
  return create(results, [&] { return given(trainer, "trainer")->trainer.step(borrowed(inputs, input_count)); });
}

kiln_status kiln_trainer_evaluate(const kiln_trainer* trainer, const kiln_tensor* inputs, size_t input_count,
                                  kiln_results** results) {
  return create(results, [&] { return given(trainer, "trainer")->trainer.evaluate(borrowed(inputs, input_count)); });
}

kiln_status kiln_trainer_set_learning_rate(const kiln_trainer* trainer, double rate) {
  return guarded([&] {
    kiln::Optimizer optimizer = given(trainer, "trainer")->trainer.optimizer();
    for (kiln::ParameterGroup& group : optimizer.groups) group.learning_rate = rate;
    trainer->trainer.set_optimizer(optimizer);
  });
}

kiln_status kiln_trainer_to_program(const kiln_trainer* trainer, kiln_program** program) {
  return create(program, [&] { return given(trainer, "trainer")->trainer.to_program(); });
}

const kiln_method* kiln_trainer_method(const kiln_trainer* trainer, size_t index) {
  return trainer != nullptr ? trainer->methods.at(index) : nullptr;
}

void kiln_trainer_free(kiln_trainer* trainer) { delete trainer; }
