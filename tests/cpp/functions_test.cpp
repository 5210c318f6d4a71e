// The error of each pointwise function in ulps, against the C library in the next wider precision.
#include <bit>
#include <cmath>
#include <cstdlib>
#include <iostream>
#include <numbers>

#include "harness.h"
#include "kernels/elementwise/fused_loop.h"

namespace kiln::testing {
namespace {

using kernels::Arithmetic;

template <class Real>
using Wider = std::conditional_t<sizeof(Real) == 4, double, long double>;

template <class Real>
struct Function {
  const char* name;
  Arithmetic operation;
  Wider<Real> (*exact)(Wider<Real>, Wider<Real>);
  double most_ulps;
  /// Errors count in ulps of this, where the result is smaller.
  double least_scale = 0;
};

template <class Real>
std::vector<Function<Real>> functions() {
  using enum Arithmetic;
  using W = Wider<Real>;
  constexpr bool kIsFloat = sizeof(Real) == 4;
  std::vector<Function<Real>> list{
      {"floor", Floor, [](W x, W) { return std::floor(x); }, 0},
      {"round", Round, [](W x, W) { return std::nearbyint(x); }, 0},
      {"trunc", Trunc, [](W x, W) { return std::trunc(x); }, 0},
      {"signbit", SignBit, [](W x, W) -> W { return std::signbit(x); }, 0},
      {"fmod", Rem, [](W x, W y) { return std::fmod(x, y); }, 0},
      {"sqrt", Sqrt, [](W x, W) { return std::sqrt(x); }, 0.5},
      {"rsqrt", Rsqrt, [](W x, W) { return 1 / std::sqrt(x); }, 1.5},
      {"exp", Exp, [](W x, W) { return std::exp(x); }, kIsFloat ? 3 : 1.5},
      {"expm1", Expm1, [](W x, W) { return std::expm1(x); }, 2},
      {"log", Log, [](W x, W) { return std::log(x); }, 1.5},
      {"log1p", Log1p, [](W x, W) { return std::log1p(x); }, 2},
      {"log2", Log2, [](W x, W) { return std::log2(x); }, 2.5},
      {"log10", Log10, [](W x, W) { return std::log10(x); }, 2.5},
      {"pow", Pow, [](W x, W y) { return std::pow(x, y); }, 1},
      {"sin", Sin, [](W x, W) { return std::sin(x); }, 2.5},
      {"cos", Cos, [](W x, W) { return std::cos(x); }, 2.5},
      {"tan", Tan, [](W x, W) { return std::tan(x); }, 4},
      {"asin", Asin, [](W x, W) { return std::asin(x); }, 4},
      {"acos", Acos, [](W x, W) { return std::acos(x); }, 4},
      {"atan", Atan, [](W x, W) { return std::atan(x); }, 4},
      {"atan2", Atan2, [](W y, W x) { return std::atan2(y, x); }, 4},
      {"sinh", Sinh, [](W x, W) { return std::sinh(x); }, 3},
      {"cosh", Cosh, [](W x, W) { return std::cosh(x); }, 3},
      {"tanh", Tanh, [](W x, W) { return std::tanh(x); }, kIsFloat ? 8 : 3},
      {"asinh", Asinh, [](W x, W) { return std::asinh(x); }, 3},
      {"acosh", Acosh, [](W x, W) { return std::acosh(x); }, 3},
      {"atanh", Atanh, [](W x, W) { return std::atanh(x); }, 3},
      {"erf", Erf, [](W x, W) { return std::erf(x); }, kIsFloat ? 8 : 3},
      {"sigmoid", Sigmoid, [](W x, W) { return 1 / (1 + std::exp(-x)); }, 3, kIsFloat ? 0.5 : 1e-292}};
  if constexpr (kIsFloat) {
    static constexpr auto kNormal = [](W x) { return std::erfc(-x / std::numbers::sqrt2) / 2; };
    static constexpr auto kGate = [](W x) { return 1 / (1 + std::exp(-x)); };
    list.insert(list.end(),
                {{"silu", Silu, [](W x, W) { return x * kGate(x); }, 4, 0.5},
                 {"gelu", Gelu, [](W x, W) { return x * kNormal(x); }, 8, 0.5},
                 {"gelu_tanh", GeluTanh,
                  [](W x, W) { return x * kGate(1.5957691216057308 * (x + 0.044715 * x * x * x)); }, 4, 0.5},
                 {"silu_grad", SiluGrad, [](W x, W) { return kGate(x) * (1 + x * kGate(-x)); }, 16, 1},
                 {"gelu_grad", GeluGrad,
                  [](W x, W) { return kNormal(x) + x * std::exp(-x * x / 2) * 0.3989422804014327; }, 8, 1}});
  }
  return list;
}

// Infinite unless NaN, infinities and the signs of zeros are right. The largest number is next to infinity.
template <class Real>
double error_in_ulps(Real got, Wider<Real> exact, double least_scale) {
  using Limits = std::numeric_limits<Real>;
  if (std::isnan(got) || std::isnan(exact)) return std::isnan(got) && std::isnan(exact) ? 0 : HUGE_VAL;
  if (exact == 0 && least_scale == 0) return got == 0 && std::signbit(got) == std::signbit(exact) ? 0 : HUGE_VAL;
  const Wider<Real> beyond = std::ldexp(Wider<Real>{1}, Limits::max_exponent);
  exact = std::clamp(exact, -beyond, beyond);
  const int exponent = std::ilogb(std::max<Wider<Real>>({std::fabs(exact), least_scale, Limits::min()}));
  return static_cast<double>(
      std::ldexp(std::fabs(std::clamp<Wider<Real>>(got, -beyond, beyond) - exact), Limits::digits - 1 - exponent));
}

template <class Real>
struct Arguments {
  std::vector<Real> first;
  std::vector<Real> second;

  void add(double x, double y) {
    first.push_back(static_cast<Real>(x));
    second.push_back(static_cast<Real>(y));
  }
};

// Every pair of special values, and the neighbours of the places where a function or its reduction changes.
template <class Real>
Arguments<Real> hard_arguments() {
  using Limits = std::numeric_limits<Real>;
  const std::vector<double> special{0,   Limits::denorm_min(), Limits::min(), 0.5,           1,        2,  3,
                                    2.5, 0x1p23 + 1,           0x1p24 + 2,    Limits::max(), HUGE_VAL, NAN};
  Arguments<Real> arguments;
  for (double x : special) {
    for (double y : special) {
      for (int signs = 0; signs < 4; ++signs) arguments.add(signs < 2 ? x : -x, signs % 2 == 0 ? y : -y);
    }
  }
  std::vector<double> places{1,
                             std::numbers::sqrt2,
                             0x1p20,
                             0x1p60,
                             0x1p-60,
                             std::log(Limits::max()),
                             std::log(Limits::max()) + std::numbers::ln2,
                             std::log(Limits::denorm_min())};
  for (int turns = 1; turns < 700'000; turns += 1 + turns / 8) places.push_back(turns * std::numbers::pi / 2);
  for (double place : places) {
    for (int steps = -2; steps <= 2; ++steps) {
      const double x = place * (1 + steps * static_cast<double>(Limits::epsilon()));
      arguments.add(x, place);
      arguments.add(-x, place / 3);
    }
  }
  return arguments;
}

// Bit patterns at an odd stride, which cover the whole range, and as many numbers of ordinary sizes.
template <class Real>
Arguments<Real> spread_arguments(uint64_t first, uint64_t count, uint64_t total) {
  using Bits = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;
  std::mt19937_64 generator(first);
  const auto ordinary = [&] {
    return std::ldexp(static_cast<double>(static_cast<int64_t>(generator())), static_cast<int>(generator() % 12) - 65);
  };
  Arguments<Real> arguments;
  for (uint64_t i = first; i < first + count; ++i) {
    const auto x = std::bit_cast<Real>(static_cast<Bits>(i * (std::numeric_limits<Bits>::max() / total | 1)));
    arguments.add(x, i % 2 == 0 ? std::bit_cast<Real>(static_cast<Bits>(generator())) : ordinary() / 256);
    arguments.add(ordinary(), ordinary());
  }
  return arguments;
}

template <class Real>
std::vector<Real> computed(Arithmetic operation, Arguments<Real>& arguments, const kernels::Microkernels& set) {
  const DType dtype = sizeof(Real) == 4 ? DType::Float32 : DType::Float64;
  std::vector<Real> results(arguments.first.size());
  const kernels::FusedLoop loop({dtype, 2, {}, {{operation, {0, 1, 0}}}, {{2}}}, {std::ssize(results)},
                                {3, {dtype, {1}}}, {&set, ThreadPool(1)});
  void* arrays[] = {arguments.first.data(), arguments.second.data(), results.data()};
  loop.run(arrays, allocate(loop.scratch_bytes()).get());
  return results;
}

// KILN_SWEEP_BITS=32 tries every float32, which takes hours, and prints the largest errors.
template <class Real>
void sweep() {
  constexpr uint64_t kBatch = 1 << 11;
  const char* bits = std::getenv("KILN_SWEEP_BITS");
  const uint64_t total = bits == nullptr ? kBatch : uint64_t{1} << std::stoi(bits);
  const std::vector<Function<Real>> list = functions<Real>();
  std::vector<double> worst(list.size());
  const auto measure = [&](Arguments<Real> arguments) {
    for (size_t f = 0; f < list.size(); ++f) {
      std::vector<Wider<Real>> exact(arguments.first.size());
      for (size_t i = 0; i < exact.size(); ++i) exact[i] = list[f].exact(arguments.first[i], arguments.second[i]);
      std::vector<Real> before;
      for (const kernels::Microkernels& set : all_instruction_sets()) {
        const std::vector<Real> got = computed(list[f].operation, arguments, set);
        for (size_t i = 0; i < got.size(); ++i) {
          if (!before.empty() && got[i] == before[i] && got[i] != 0) continue;
          const double error = error_in_ulps(got[i], exact[i], list[f].least_scale);
          if (error <= worst[f]) continue;
          worst[f] = error;
          EXPECT_LE(error, list[f].most_ulps) << message("{}({}, {}) is {} on {}", list[f].name, arguments.first[i],
                                                         arguments.second[i], got[i], set.name);
        }
        before = got;
      }
    }
  };
  measure(hard_arguments<Real>());
  for (uint64_t first = 0; first < total; first += kBatch) measure(spread_arguments<Real>(first, kBatch, total));
  for (size_t f = 0; bits != nullptr && f < list.size(); ++f) std::cout << list[f].name << ' ' << worst[f] << '\n';
}

TEST(Functions, StayWithinTheirUlpsInFloat32) { sweep<float>(); }

TEST(Functions, StayWithinTheirUlpsInFloat64) {
  if (std::numeric_limits<long double>::digits <= 53) GTEST_SKIP() << "there is no wider precision";
  sweep<double>();
}

TEST(Functions, AreExactAtWholePowers) {
  Case test(0);
  const Value counting =
      cast(test.input(test.whole_numbers({50}, DType::Int64)) * 0 + iota(test.graph, 50), DType::Float32);
  std::vector<Value> results;
  for (DType dtype : {DType::Float32, DType::Float64}) {
    const Value small = cast(minimum(counting, 10), dtype);
    const Value tens = binary(Op::Pow, 10, small);
    const Value twos = binary(Op::Pow, 2, cast(counting * 5 - 140, dtype));
    results.insert(results.end(), {tens, unary(Op::Log10, tens), unary(Op::Log10, 1 / tens), unary(Op::Log2, twos),
                                   binary(Op::Pow, -3, small), pow(small, 4)});
  }
  test.expect_match(results, 0);
}

}  // namespace
}  // namespace kiln::testing
