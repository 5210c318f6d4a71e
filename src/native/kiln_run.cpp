// Runs and times a model with no Python, on the public API alone.
#include <algorithm>
#include <charconv>
#include <chrono>
#include <cstdio>
#include <filesystem>

#include "kiln/compile.h"
#include "kiln/npy.h"

namespace {

constexpr const char* kUsage = R"(usage: kiln-run FILE [options]

Runs a .kiln, .pt2 or .pte file, and times it.

  --input [NAME=]FILE   a .npy file for an input, by name or in order (default: zeros, at the least sizes)
  --output FILE         a .npy file for the next result
  --method NAME         default: forward
  --threads N           default: KILN_THREADS, or the cores that the process may use
  --repeat N            timed calls (default: as many as fit in half a second; 0 for none)
  --no-winograd         convolve directly, with less rounding; slower
  --low-memory          keep no packed copy of the weights; slower
)";

struct WrongUsage : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Request {
  std::string file;
  std::string method = "forward";
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  std::optional<int> repeat;
  kiln::CompileOptions options;
  bool wants_help = false;
};

int count_in(const std::string& flag, const std::string& text) {
  int count = 0;
  const auto [end, problem] = std::from_chars(text.data(), text.data() + text.size(), count);
  if (problem != std::errc() || end != text.data() + text.size() || count < 0)
    throw WrongUsage(flag + " needs a whole number, but got '" + text + "'");
  return count;
}

Request parse(const std::vector<std::string>& words) {
  Request request;
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string& word = words[i];
    const auto value = [&] { return ++i < words.size() ? words[i] : throw WrongUsage(word + " needs a value"); };
    if (word == "--help" || word == "-h") return {.wants_help = true};
    if (word == "--input") {
      request.inputs.push_back(value());
    } else if (word == "--output") {
      request.outputs.push_back(value());
    } else if (word == "--method") {
      request.method = value();
    } else if (word == "--threads") {
      request.options.run.threads = count_in(word, value());
    } else if (word == "--repeat") {
      request.repeat = count_in(word, value());
    } else if (word == "--no-winograd") {
      request.options.run.winograd = false;
    } else if (word == "--low-memory") {
      request.options.run.low_memory = true;
    } else if (word.starts_with('-') || !request.file.empty()) {
      throw WrongUsage("'" + word + "' is not understood");
    } else {
      request.file = word;
    }
  }
  if (request.file.empty()) throw WrongUsage("there is no FILE");
  return request;
}

kiln::MethodSpec method_of(const kiln::Program& program, const std::string& name) {
  std::string names;
  for (const kiln::MethodSpec& method : program.methods()) {
    if (method.name == name) return method;
    names += (names.empty() ? "" : ", ") + method.name;
  }
  throw kiln::InputError("This program has no method '" + name + "'. It has: " + names + ".");
}

std::vector<kiln::Tensor> zeros_for(const kiln::Program& program, const kiln::MethodSpec& method) {
  kiln::Sizes sizes;
  for (const kiln::DynamicSize& size : method.sizes)
    sizes.push_back(std::min(std::max<int64_t>(size.min, 1), size.max.value_or(INT64_MAX)));
  const auto shapes = program.input_shapes(method.name, sizes);
  if (!shapes) throw kiln::InputError("The model does not take its least sizes all at once. Give --input.");
  std::vector<kiln::Tensor> inputs;
  for (size_t i = 0; i < shapes->size(); ++i)
    inputs.push_back(kiln::Tensor::zeros(method.inputs[i].dtype, (*shapes)[i]));
  std::puts("The inputs are zeros, which some layers skip. Give --input for a fair time.");
  return inputs;
}

std::vector<kiln::Tensor> read_inputs(const std::vector<std::string>& given, const kiln::MethodSpec& method) {
  std::vector<kiln::Tensor> inputs(method.inputs.size());
  for (const std::string& word : given) {
    const size_t named =
        std::ranges::find_if(method.inputs, [&](const auto& spec) { return word.starts_with(spec.name + "="); }) -
        method.inputs.begin();
    const size_t place =
        named < inputs.size() ? named : std::ranges::find(inputs, false, &kiln::Tensor::defined) - inputs.begin();
    if (place == inputs.size() || inputs[place].defined())
      throw kiln::InputError(method.name + "() has no input left for '" + word + "'.");
    inputs[place] = kiln::load_npy(named < inputs.size() ? word.substr(method.inputs[named].name.size() + 1) : word);
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].defined()) throw kiln::InputError("There is no --input for '" + method.inputs[i].name + "'.");
  }
  return inputs;
}

// Each call starts from the same state, or a cache would fill up.
void show_time(const kiln::Program& program, const Request& request, const std::vector<kiln::Tensor>& inputs) {
  std::vector<double> times;
  for (double total = 0; request.repeat ? std::ssize(times) < *request.repeat
                                        : times.size() < 3 || (total < 500 && times.size() < 10'000);) {
    program.reset_state();
    const auto start = std::chrono::steady_clock::now();
    program.run(request.method, inputs);
    total +=
        times.emplace_back(std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count());
  }
  if (times.empty()) return;
  std::ranges::sort(times);
  std::printf("time: %.3g ms, the median of %zu calls; threads: %d (%s)\n", times[times.size() / 2], times.size(),
              program.threads(), program.instruction_set().c_str());
}

void refuse_overwriting(const Request& request) {
  std::vector<std::string> taken{request.file};
  for (const std::string& word : request.inputs) taken.insert(taken.end(), {word, word.substr(word.find('=') + 1)});
  for (const std::string& output : request.outputs) {
    for (const std::string& other : taken) {
      std::error_code is_absent;
      if (output == other || std::filesystem::equivalent(output, other, is_absent))
        throw kiln::InputError("Writing '" + output + "' would overwrite '" + other + "'. Choose another file.");
    }
    taken.push_back(output);
  }
}

void run(const Request& request) {
  refuse_overwriting(request);
  const kiln::Program program = kiln::compile_file(request.file, request.options);
  const kiln::MethodSpec method = method_of(program, request.method);
  if (request.outputs.size() > method.outputs.size())
    throw kiln::InputError("There are more --output files than " + method.name + "() has results.");
  const bool makes_up = request.inputs.empty() && !method.inputs.empty();
  const std::vector<kiln::Tensor> inputs = makes_up ? zeros_for(program, method) : read_inputs(request.inputs, method);
  const std::vector<kiln::Tensor> results = program.run(method.name, inputs);
  for (size_t i = 0; i < results.size(); ++i) {
    std::string shape;
    for (int64_t size : results[i].shape()) shape += (shape.empty() ? "" : ", ") + std::to_string(size);
    std::printf("result %zu: %s[%s]\n", i, std::string(kiln::name_of(results[i].dtype())).c_str(), shape.c_str());
    if (i < request.outputs.size()) kiln::save_npy(results[i], request.outputs[i]);
  }
  show_time(program, request, inputs);
}

}  // namespace

int main(int count, char** words) {
  try {
    const Request request = parse({words + 1, words + count});
    request.wants_help ? void(std::fputs(kUsage, stdout)) : run(request);
    return 0;
  } catch (const WrongUsage& error) {
    std::fprintf(stderr, "kiln-run: %s\n\n%s", error.what(), kUsage);
    return 2;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "kiln-run: %s\n", error.what());
    return 1;
  }
}
