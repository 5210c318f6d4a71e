#include <random>

#include "formats/json.h"
#include "fuzzing.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t capacity);

namespace kiln::fuzzing {
namespace {

constexpr int64_t kEdges[] = {
    0, 1, -1, 2, 3, 15, 16, 17, 64, 255, 65536, INT32_MAX, int64_t{1} << 32, int64_t{1} << 40, INT64_MAX, INT64_MIN};
constexpr size_t kMaxRemembered = 200;
// Where a change can only be refused or ignored.
constexpr std::string_view kDullKeys[] = {"metadata", "origins", "origin", "device", "layout", "requires_grad"};

using Place = std::pair<std::string, Json*>;

void list_places(const std::string& key, Json& json, std::vector<Place>& places) {
  places.emplace_back(key, &json);
  if (std::ranges::count(kDullKeys, key) > 0) return;
  if (json.is_array()) {
    for (Json& item : json) list_places(key + "[]", item, places);
  } else if (json.is_object()) {
    for (auto item = json.begin(); item != json.end(); ++item) list_places(item.key(), *item, places);
  }
}

void change(Json& root, std::mt19937& chance) {
  // What other inputs had under each key.
  static std::map<std::string, std::vector<Json>> seen;
  std::vector<Place> places;
  list_places("", root, places);
  const auto any = [&]() -> const Place& { return places[chance() % places.size()]; };
  for (int i = 0; i < 20; ++i) {
    const auto& [key, json] = any();
    if (json->size() > 8 || json == &root || key.starts_with("methods") || key.starts_with("graph")) continue;
    std::vector<Json>& known = seen[key];
    (known.size() < kMaxRemembered ? known.emplace_back() : known[chance() % known.size()]) = *json;
  }
  const Place* place = &any();
  for (int tries = 0; tries < 3 && place->second->is_object(); ++tries) place = &any();
  Json& json = *place->second;
  const std::vector<Json>& known = seen[place->first];
  if (!known.empty() && chance() % 5 < (json.is_number() ? 1U : 4U)) {
    json = known[chance() % known.size()];
  } else if (json.is_number_integer() && chance() % 2 == 0) {
    const uint64_t bits = json.is_number_unsigned() ? json.get<uint64_t>() : static_cast<uint64_t>(json.get<int64_t>());
    json = static_cast<int64_t>(bits + chance() % 7 - 3);
  } else if (json.is_boolean()) {
    json = !json.get<bool>();
  } else if (json.is_string()) {
    std::string text = json;
    const size_t length = text.size();
    text.resize(length + 16);
    text.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(text.data()), length, text.size()));
    json = text;
  } else if (json.is_structured() && !json.empty()) {
    const auto item = std::next(json.begin(), static_cast<int64_t>(chance() % json.size()));
    json.is_array() && chance() % 2 == 0 ? void(json.insert(item, Json(*item))) : void(json.erase(item));
  } else {
    json = kEdges[chance() % std::size(kEdges)];
  }
}

}  // namespace

size_t mutate(uint8_t* data, size_t size, size_t capacity, unsigned seed) {
  std::mt19937 chance(seed);
  Json root = size > 0 && data[0] == '{' ? Json::parse(data, data + size, nullptr, false) : Json();
  if (!root.is_object() || chance() % 50 == 0) return LLVMFuzzerMutate(data, size, capacity);
  change(root, chance);
  const std::string text = write_json(root);
  return text.size() <= capacity ? text.copy(reinterpret_cast<char*>(data), text.size()) : size;
}

}  // namespace kiln::fuzzing
