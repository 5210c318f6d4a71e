#pragma once

#include <stdexcept>

namespace kiln {

/// The base of every refusal. A call that throws one leaves its program's state as it was.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The model could not be turned into a graph.
class CaptureError : public Error {
 public:
  using Error::Error;
};

/// The model uses something that Kiln lacks.
class UnsupportedError : public Error {
 public:
  using Error::Error;
};

/// An argument is not what the program takes.
class InputError : public Error {
 public:
  using Error::Error;
};

/// A file is missing, damaged, foreign or cannot be written.
class FileError : public Error {
 public:
  using Error::Error;
};

/// Another runtime failed.
class BackendError : public Error {
 public:
  using Error::Error;
};

}  // namespace kiln
