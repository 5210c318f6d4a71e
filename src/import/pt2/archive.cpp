#include "formats/zip.h"
#include "import/pt2/exported.h"
#include "import/schema.h"

namespace kiln {
namespace {

class Archive {
 public:
  explicit Archive(const std::string& path) : path_(path), zip_(path) {
    // Everything lies under one folder, named after the file when it was saved.
    for (const auto& [name, entry] : zip_.entries()) {
      if (name.ends_with("/archive_format")) root_ = name.substr(0, name.rfind('/') + 1);
    }
    require<FileError>(
        !root_.empty() && zip_.read_text(root_ + "archive_format") == "pt2",
        "'{}' is not a .pt2 file from torch.export.save in PyTorch 2.9 or later. Checkpoints from torch.save "
        "and TorchScript files are pickles, which Kiln never opens: export the model instead.",
        path);
    require<FileError>(!has("byteorder") || zip_.read_text(root_ + "byteorder") == "little", "'{}' is big-endian.",
                       path);
    require<FileError>(has("models/model.json"), "'{}' holds no exported program named 'model'.", path);
  }

  ExportedSource read() const {
    ExportedSource source;
    source.json = read_json("models/model.json");
    check_schema_version(parse_json(source.json), true);
    read_weights("data/weights/", "model_weights_config.json", source);
    read_weights("data/constants/", "model_constants_config.json", source);
    return source;
  }

 private:
  bool has(const std::string& name) const { return zip_.entries().contains(root_ + name); }

  std::string read_json(const std::string& name) const {
    require<FileError>(zip_.entry(root_ + name).size <= kMaxJsonBytes, "'{}' has a graph beyond the limit of 1 GiB.",
                       path_);
    return zip_.read_text(root_ + name);
  }

  void read_weights(const std::string& folder, const std::string& table, ExportedSource& source) const {
    require<FileError>(has(folder + table),
                       "'{}' keeps its weights as a pickle, which Kiln never opens. "
                       "Save it again with PyTorch 2.9 or later.",
                       path_);
    const Json config = parse_json(read_json(folder + table));
    std::map<std::string, std::shared_ptr<std::byte>> storages;
    for (const auto& [name, payload] : config.at("config").items()) {
      require<FileError>(
          !payload.at("use_pickle").get<bool>(),
          "'{}' keeps '{}' as a pickle, which Kiln never opens. Make it a plain tensor and export again: "
          "torchao.utils.unwrap_tensor_subclass(model) does that for quantised weights.",
          path_, name);
      const std::string entry = root_ + folder + payload.at("path_name").get<std::string>();
      if (!storages.contains(entry)) storages[entry] = zip_.read(entry);
      source.weights[name] = window_on(storages[entry], zip_.entry(entry).size, payload.at("tensor_meta"), name);
    }
  }

  ExportedWeight window_on(const std::shared_ptr<std::byte>& storage, int64_t bytes, const Json& meta,
                           const std::string& name) const {
    ExportedWeight weight{dtype_from_schema(meta.at("dtype")), example_sizes(meta.at("sizes")),
                          example_sizes(meta.at("strides")), storage.get(), storage};
    int64_t offset = meta.at("storage_offset").at("as_int");
    if (is_complex_code(meta.at("dtype"))) {  // pairs of reals, along one more axis
      for (int64_t& stride : weight.strides) stride = (Dim(stride) * 2).constant();
      offset = (Dim(offset) * 2).constant();
      weight.shape.push_back(2);
      weight.strides.push_back(1);
    }
    if (element_count(weight.shape) == 0 && weight.strides.size() == weight.shape.size()) return weight;
    bool valid = offset >= 0 && weight.strides.size() == weight.shape.size();
    __int128_t last = offset;
    for (size_t axis = 0; valid && axis < weight.shape.size(); ++axis) {
      valid = weight.strides[axis] >= 0;
      last += static_cast<__int128_t>(weight.shape[axis] - 1) * weight.strides[axis];
    }
    require<FileError>(valid && last < bytes / size_of(weight.dtype), "'{}' is damaged: '{}' reaches beyond its data.",
                       path_, name);
    weight.data += offset * size_of(weight.dtype);
    return weight;
  }

  std::string path_;
  ZipReader zip_;
  std::string root_;
};

}  // namespace

ExportedSource read_pt2(const std::string& path) {
  try {
    return Archive(path).read();
  } catch (const FileError&) {
    throw;
  } catch (const UnsupportedError& error) {
    fail<UnsupportedError>("Cannot import '{}': {}", path, error.what());
  } catch (const std::exception& error) {
    fail<FileError>("'{}' is damaged: {}", path, error.what());
  }
}

}  // namespace kiln
