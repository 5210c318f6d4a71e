#include "kiln/npy.h"

#include <algorithm>
#include <charconv>

#include "core/elements.h"
#include "core/files.h"
#include "core/format.h"
#include "core/integers.h"

namespace kiln {
namespace {

constexpr std::string_view kNpyMagic = "\x93NUMPY";
constexpr int64_t kMaxHeaderBytes = 1 << 16;
constexpr std::pair<std::string_view, DType> kCodes[] = {
    {"|b1", DType::Bool},    {"|u1", DType::UInt8},   {"|i1", DType::Int8},
    {"<i2", DType::Int16},   {"<i4", DType::Int32},   {"<i8", DType::Int64},
    {"<f2", DType::Float16}, {"<f4", DType::Float32}, {"<f8", DType::Float64}};

// The header is a Python dictionary, of which this is what follows one key, spaces removed.
std::string_view value_of(std::string_view header, std::string_view key) {
  const size_t at = header.find(message("'{}':", key));
  require(at != std::string_view::npos, "its header has no {}", key);
  return header.substr(at + key.size() + 3);
}

DType dtype_in(std::string_view header) {
  const std::string_view code = value_of(header, "descr");
  for (const auto& [known, dtype] : kCodes) {
    if (code.starts_with(message("'{}'", known))) return dtype;
  }
  fail("its dtype {:?} is not one of Kiln's", code.substr(0, std::min<size_t>(code.find(','), 20)));
}

Sizes shape_in(std::string_view header) {
  std::string_view text = value_of(header, "shape");
  require(text.starts_with('('), "its shape is no tuple");
  Sizes shape;
  for (text.remove_prefix(1); !text.starts_with(')');) {
    require(shape.size() < kMaxRank, "it has more than {} axes", kMaxRank);
    const auto [end, problem] = std::from_chars(text.data(), text.data() + text.size(), shape.emplace_back());
    require(problem == std::errc(), "its shape is not whole numbers");
    text.remove_prefix(end - text.data());
    if (text.starts_with(',')) text.remove_prefix(1);
  }
  return shape;
}

Tensor read_npy(const InputFile& file) {
  require(file.size() >= 10 && file.read_text(0, kNpyMagic.size()) == kNpyMagic, "it is not a .npy file");
  const bool is_short = file.read_as<uint8_t>(kNpyMagic.size()) == 1;
  const int64_t start = is_short ? 10 : 12;
  const int64_t length = is_short ? file.read_as<uint16_t>(8) : file.read_as<uint32_t>(8);
  require(length <= kMaxHeaderBytes, "its header is beyond the limit of {} bytes", kMaxHeaderBytes);
  std::string header = file.read_text(start, length);
  std::erase(header, ' ');
  const DType dtype = dtype_in(header);
  const Sizes shape = shape_in(header);
  const int64_t bytes = element_count(shape) * size_of(dtype);
  require(start + length + bytes == file.size(), "it has {} bytes of data, but its shape needs {}",
          file.size() - start - length, bytes);
  Tensor tensor = Tensor::empty(dtype, shape);
  file.read(start + length, bytes, tensor.bytes());
  if (bytes == 0 || !value_of(header, "fortran_order").starts_with("True")) return tensor;
  Sizes strides(shape.size(), 1);
  for (size_t axis = 1; axis < shape.size(); ++axis) strides[axis] = strides[axis - 1] * shape[axis - 1];
  return Tensor::gather(dtype, shape, strides, tensor.bytes());
}

}  // namespace

Tensor load_npy(const std::string& path) {
  const InputFile file(path);
  try {
    return read_npy(file);
  } catch (const FileError&) {
    throw;
  } catch (const Error& error) {
    fail<FileError>("Cannot load '{}': {}.", path, error.what());
  }
}

void save_npy(const Tensor& tensor, const std::string& path) {
  const Tensor plain = tensor.dtype() == DType::BFloat16
                           ? tensor_of(DType::Float32, tensor.shape(), elements_of<float>(tensor))
                           : tensor;
  std::string header =
      message("{{'descr': '{}', 'fortran_order': False, 'shape': (",
              std::ranges::find(kCodes, plain.dtype(), &std::pair<std::string_view, DType>::second)->first);
  for (int64_t size : plain.shape()) header += message("{}, ", size);
  header += ")}";
  header.resize(round_up(std::ssize(header) + 11, 64) - 11, ' ');
  header += '\n';
  AtomicFile file(path);
  file.write(kNpyMagic);
  file.write(std::string{1, 0, static_cast<char>(header.size() % 256), static_cast<char>(header.size() / 256)});
  file.write(header);
  file.write({plain.bytes(), static_cast<size_t>(plain.byte_size())});
  file.commit();
}

}  // namespace kiln
