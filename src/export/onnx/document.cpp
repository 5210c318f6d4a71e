// The numbers here are the fields' own in ONNX's messages.
#include "export/onnx/document.h"

#include <deque>
#include <filesystem>
#include <set>

#include "export/onnx/protobuf.h"

namespace kiln::onnx {
namespace {

constexpr int64_t kMaxMessageBytes = (int64_t{1} << 31) - (1 << 20);
// Shape inference reads small tensors, and cannot follow them to another file.
constexpr int64_t kMinExternalBytes = 1024;
// So that a runtime can map the weights.
constexpr int64_t kExternalAlignment = 4096;
constexpr int64_t kMaxRepeatedBytes = 1 << 20;
constexpr std::string_view kContributedDomain = "com.microsoft";

int64_t format_version(int opset) {
  if (opset >= 23) return opset - 12;
  return opset >= 21 ? 10 : opset >= 19 ? 9 : opset >= 15 ? 8 : 7;
}

Message entry(std::string_view key, std::string_view value) { return Message().text(1, key).text(2, value); }

// Tensors with the same memory are written once.
class DataFile {
 public:
  explicit DataFile(const std::string& path) : file_(path), location_(std::filesystem::path(path).filename()) {}

  const std::string& location() const { return location_; }
  void commit() { file_.commit_reproducible(); }

  int64_t offset_of(const Tensor& value) {
    const auto [entry, is_new] = offsets_.try_emplace({value.bytes(), value.byte_size()}, size_);
    if (!is_new) return entry->second;
    const int64_t padding = -value.byte_size() & (kExternalAlignment - 1);
    file_.write(std::span(value.bytes(), value.byte_size()));
    file_.write(std::string(padding, '\0'));
    size_ += value.byte_size() + padding;
    return entry->second;
  }

 private:
  AtomicFile file_;
  std::string location_;
  std::map<std::pair<const std::byte*, int64_t>, int64_t> offsets_;
  int64_t size_ = 0;
};

int64_t repeated_bytes(std::span<const Document> documents) {
  std::set<const std::byte*> seen;
  int64_t repeated = 0;
  for (const Document& document : documents) {
    for (const auto& [slot, value] : document.initializers)
      repeated += seen.insert(value.bytes()).second ? 0 : value.byte_size();
  }
  return documents.size() > 1 ? repeated : 0;
}

class Encoder {
 public:
  explicit Encoder(const Document& document) : document_(document), names_(document.names.size()) {
    for (const auto* ports : {&document.main.inputs, &document.main.outputs}) {
      for (const Port& port : *ports) name(port.slot);
    }
  }

  // With `data`, the weights are written there.
  Message model(DataFile* data) {
    Message main = graph(document_.main, document_.name);
    for (const auto& [slot, value] : document_.initializers) {
      Message tensor;
      for (const int64_t size : value.shape()) tensor.integer(1, size);
      tensor.integer(2, element_type(value.dtype())).text(8, name(slot));
      if (data == nullptr || value.byte_size() < kMinExternalBytes) {
        main.nested(5, tensor.bytes(9, value));
        continue;
      }
      tensor.nested(13, entry("location", data->location()))
          .nested(13, entry("offset", to_text(data->offset_of(value))));
      main.nested(5, tensor.nested(13, entry("length", to_text(value.byte_size()))).integer(14, 1));
    }
    Message model;
    model.integer(1, format_version(document_.opset)).text(2, "Kiln").nested(7, main);
    model.nested(8, Message().text(1, "").integer(2, document_.opset));
    if (document_.has_contributed_steps) model.nested(8, Message().text(1, kContributedDomain).integer(2, 1));
    for (const auto& [key, value] : document_.metadata) model.nested(14, entry(key, value));
    return model;
  }

 private:
  std::string name(Slot slot) {
    if (slot == kAbsent) return "";
    if (names_[slot].empty()) names_[slot] = taken_.distinct(document_.names[slot]);
    return names_[slot];
  }

  Message port(const Port& port) {
    Message shape;
    for (const Dim& size : port.type.shape) {
      shape.nested(1, size.is_constant() ? Message().integer(1, size.constant()) : Message().text(2, to_text(size)));
    }
    const Message tensor = Message().integer(1, element_type(port.type.dtype)).nested(2, shape);
    return Message().text(1, name(port.slot)).nested(2, Message().nested(1, tensor));
  }

  Message setting(const Setting& setting) {
    const auto& [key, value] = setting;
    Message result = Message().text(1, key);
    if (const auto* real = std::get_if<float>(&value)) return result.real(2, *real).integer(20, 1);
    if (const auto* integer = std::get_if<int64_t>(&value)) return result.integer(3, *integer).integer(20, 2);
    if (const auto* text = std::get_if<std::string>(&value)) return result.text(4, *text).integer(20, 3);
    if (const auto* body = std::get_if<std::shared_ptr<const Body>>(&value)) {
      return result.nested(6, graph(**body, key)).integer(20, 5);
    }
    for (const int64_t integer : std::get<Sizes>(value)) result.integer(8, integer);
    return result.integer(20, 7);
  }

  Message graph(const Body& body, const std::string& title) {
    Message result;
    for (const Step& step : body.steps) {
      Message node;
      for (const Slot input : step.inputs) node.text(1, name(input));
      for (const Slot output : step.outputs) node.text(2, name(output));
      node.text(3, name(step.outputs[0]) + (step.note.empty() ? "" : ": " + step.note)).text(4, step.op);
      for (const Setting& each : step.settings) node.nested(5, setting(each));
      if (step.is_contributed) node.text(7, kContributedDomain);
      result.nested(1, node);
    }
    result.text(2, title.empty() ? "unnamed" : title);
    for (const Port& input : body.inputs) result.nested(11, port(input));
    for (const Port& output : body.outputs) result.nested(12, port(output));
    return result;
  }

  const Document& document_;
  std::vector<std::string> names_;
  exporting::Names taken_;
};

}  // namespace

int64_t element_type(DType dtype) {
  constexpr int64_t kCodes[] = {9, 2, 3, 5, 6, 7, 10, 16, 1, 11};  // in DType's order
  return kCodes[static_cast<int>(dtype)];
}

void save(std::span<const Document> documents, std::span<const std::string> paths, bool external_data) {
  std::vector<Message> models;
  for (const Document& document : documents) {
    external_data = external_data || models.emplace_back(Encoder(document).model(nullptr)).size() > kMaxMessageBytes;
  }
  std::optional<DataFile> data;
  if (external_data || repeated_bytes(documents) > kMaxRepeatedBytes) {
    data.emplace(paths[0] + ".data");
    models.clear();
    for (const Document& document : documents) models.push_back(Encoder(document).model(&*data));
  }
  std::deque<AtomicFile> files;
  for (size_t i = 0; i < models.size(); ++i) models[i].write_to(files.emplace_front(paths[i]));
  if (data) data->commit();
  for (AtomicFile& file : files) file.commit_reproducible();
}

}  // namespace kiln::onnx
