#pragma once

#include <nanobind/stl/filesystem.h>

#include <type_traits>

// A file's name need not be UTF-8, as a std::string from Python must. These take each string argument as a path.
namespace kiln::python {

template <class T>
using AsPath = std::conditional_t<std::is_same_v<T, const std::string&>, const std::filesystem::path&, T>;

template <class Result, class... Arguments>
auto with_path(Result (*function)(Arguments...)) {
  return [function](AsPath<Arguments>... arguments) { return function(arguments...); };
}

template <class Owner>
auto with_path(void (Owner::*method)(const std::string&) const) {
  return [method](const Owner& owner, const std::filesystem::path& path) { (owner.*method)(path); };
}

}  // namespace kiln::python
