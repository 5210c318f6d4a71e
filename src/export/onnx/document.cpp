// The numbers here are the fields' own in ONNX's messages.
#include "export/onnx/document.h"

#include <filesystem>

#include "export/onnx/protobuf.h"

namespace kiln::onnx {
namespace {

constexpr int64_t kMaxMessageBytes = (int64_t{1} << 31) - (1 << 20);
// Shape inference reads small tensors, and cannot follow them to another file.
constexpr int64_t kMinExternalBytes = 1024;
// So that a runtime can map the weights.
constexpr int64_t kExternalAlignment = 4096;

int64_t format_version(int opset) {
  if (opset >= 23) return opset - 12;
  return opset >= 21 ? 10 : opset >= 19 ? 9 : opset >= 15 ? 8 : 7;
}

Message entry(std::string_view key, std::string_view value) { return Message().text(1, key).text(2, value); }

class Encoder {
 public:
  explicit Encoder(const Document& document) : document_(document), names_(document.names.size()) {
    for (const auto* ports : {&document.main.inputs, &document.main.outputs}) {
      for (const Port& port : *ports) name(port.slot);
    }
  }

  // With `data`, the weights are written there.
  Message model(AtomicFile* data, const std::string& location) {
    Message main = graph(document_.main, document_.name);
    int64_t offset = 0;
    for (const auto& [slot, value] : document_.initializers) {
      Message tensor;
      for (const int64_t size : value.shape()) tensor.integer(1, size);
      tensor.integer(2, element_type(value.dtype())).text(8, name(slot));
      if (data == nullptr || value.byte_size() < kMinExternalBytes) {
        main.nested(5, tensor.bytes(9, value));
        continue;
      }
      tensor.nested(13, entry("location", location)).nested(13, entry("offset", to_text(offset)));
      main.nested(5, tensor.nested(13, entry("length", to_text(value.byte_size()))).integer(14, 1));
      const int64_t padding = -value.byte_size() & (kExternalAlignment - 1);
      data->write(std::span(value.bytes(), value.byte_size()));
      data->write(std::string(padding, '\0'));
      offset += value.byte_size() + padding;
    }
    Message model;
    model.integer(1, format_version(document_.opset)).text(2, "Kiln").nested(7, main);
    model.nested(8, Message().text(1, "").integer(2, document_.opset));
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

void save(const Document& document, const std::string& path, bool external_data) {
  Encoder encoder(document);
  AtomicFile file(path);
  Message model = encoder.model(nullptr, "");
  std::optional<AtomicFile> data;
  if (external_data || model.size() > kMaxMessageBytes) {
    model = encoder.model(&data.emplace(path + ".data"), std::filesystem::path(path + ".data").filename());
  }
  model.write_to(file);
  if (data) data->commit_reproducible();
  file.commit_reproducible();
}

}  // namespace kiln::onnx
