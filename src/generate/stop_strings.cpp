#include "generate/stop_strings.h"

#include <algorithm>
#include <charconv>
#include <mutex>

#include "core/format.h"
#include "formats/json.h"

namespace kiln::generation {
namespace {

using Pieces = std::vector<std::string>;

constexpr int64_t kMostTokens = int64_t{1} << 22;

void replace_all(std::string& text, const std::string& from, const std::string& to) {
  for (size_t at = text.find(from); !from.empty() && at != std::string::npos; at = text.find(from, at + to.size()))
    text.replace(at, from.size(), to);
}

// A byte-level vocabulary writes printable Latin-1 bytes as themselves, and the others in order from U+0100 on.
std::string from_byte_level(const std::string& piece) {
  constexpr int kControls = 0x21;
  constexpr int kMiddle = 0xa1 - 0x7f;
  std::string bytes;
  for (size_t i = 0; i < piece.size(); ++i) {
    int code = static_cast<unsigned char>(piece[i]);
    if (code >= 0xe0) return piece;
    if (code >= 0xc0 && i + 1 < piece.size()) code = (code & 0x1f) << 6 | (piece[++i] & 0x3f);
    const int rank = code - 0x100;
    if (rank > kControls + kMiddle) return piece;
    if (rank >= 0) code = rank < kControls ? rank : (rank < kControls + kMiddle ? 0x7f + rank - kControls : 0xad);
    bytes += static_cast<char>(code);
  }
  return bytes;
}

std::string from_byte_fallback(const std::string& piece) {
  uint8_t byte = 0;
  const bool is_byte = piece.size() == 6 && piece.starts_with("<0x") && piece.back() == '>' &&
                       std::from_chars(&piece[3], &piece[5], byte, 16).ptr == &piece[5];
  return is_byte ? std::string(1, static_cast<char>(byte)) : piece;
}

// One of the `tokenizers` package's decoders.
void decode(const Json& decoder, Pieces& pieces) {
  const auto text = [&](const char* key) { return decoder.at(key).get<std::string>(); };
  const auto replace = [&](const std::string& from, const std::string& to) {
    for (std::string& piece : pieces) replace_all(piece, from, to);
  };
  const std::string type = decoder.is_null() ? "" : text("type");
  if (type == "Sequence") {
    for (const Json& each : items_of(decoder.at("decoders"))) decode(each, pieces);
  } else if (type == "ByteLevel" || type == "ByteFallback") {
    std::ranges::transform(pieces, pieces.begin(), type == "ByteLevel" ? from_byte_level : from_byte_fallback);
  } else if (type == "Replace" && decoder.at("pattern").contains("String")) {
    replace(decoder.at("pattern").at("String").get<std::string>(), text("content"));
  } else if (type == "Metaspace" || type == "BPEDecoder") {
    replace(text(type == "Metaspace" ? "replacement" : "suffix"), " ");
  } else if (type == "WordPiece" || type.empty()) {
    const std::string prefix = type.empty() ? "" : text("prefix");
    for (std::string& piece : pieces)
      piece = !prefix.empty() && piece.starts_with(prefix) ? piece.substr(prefix.size()) : " " + piece;
  } else {
    require<UnsupportedError>(type == "Fuse" || type == "Strip",
                              "Kiln cannot look for stop_strings through the tokenizer's {} decoder.", type);
  }
}

Pieces pieces_of(const Json& tokenizer) {
  Pieces pieces;
  const auto add = [&](int64_t token, const std::string& piece) {
    require(token >= 0 && token < kMostTokens, "the token {} is outside 0 to {}", token, kMostTokens - 1);
    pieces.resize(std::max<size_t>(pieces.size(), token + 1));
    pieces[token] = piece;
  };
  const Json& vocabulary = tokenizer.at("model").at("vocab");
  if (vocabulary.is_array()) {
    for (const Json& entry : vocabulary) add(std::ssize(pieces), entry.at(0).get<std::string>());
  } else {
    for (const auto& [piece, token] : vocabulary.items()) add(token.get<int64_t>(), piece);
  }
  decode(tokenizer.at("decoder"), pieces);
  for (const Json& added : items_of(tokenizer.at("added_tokens")))
    add(added.at("id").get<int64_t>(), added.at("content").get<std::string>());
  return pieces;
}

// Parsing a large tokenizer takes longer than a short generation, so the last one is kept.
std::shared_ptr<const Pieces> cached_pieces(const std::string& tokenizer) {
  static std::mutex mutex;
  static std::string source;
  static std::shared_ptr<const Pieces> pieces;
  const std::scoped_lock lock(mutex);
  if (pieces && source == tokenizer) return pieces;
  pieces.reset();
  source = tokenizer;
  try {
    pieces = std::make_shared<const Pieces>(pieces_of(parse_json(tokenizer)));
  } catch (const UnsupportedError&) {
    throw;
  } catch (const std::exception& error) {
    fail<FileError>("The program's metadata 'tokenizer' is damaged: {}", error.what());
  }
  return pieces;
}

}  // namespace

StopStrings::StopStrings(std::vector<std::string> strings, const std::map<std::string, std::string>& metadata)
    : strings_(std::move(strings)) {
  if (strings_.empty()) return;
  const auto tokenizer = metadata.find("tokenizer");
  require<UnsupportedError>(tokenizer != metadata.end(),
                            "The generation has stop_strings={}, but the program has no tokenizer. Compile the model "
                            "by its hf: name, or pass stop_strings=None.",
                            write_json(strings_));
  pieces_ = cached_pieces(tokenizer->second);
}

bool StopStrings::are_reached(std::span<const int64_t> before, int64_t token) const {
  const auto piece = [&](int64_t of) { return of >= 0 && of < std::ssize(*pieces_) ? (*pieces_)[of] : std::string(); };
  return std::ranges::any_of(strings_, [&](const std::string& wanted) {
    std::string lead;
    for (size_t i = before.size(); i-- > 0 && lead.size() < wanted.size();) lead.insert(0, piece(before[i]));
    lead.erase(0, lead.size() - std::min(lead.size(), wanted.size() - 1));
    return (lead + piece(token)).find(wanted) != std::string::npos;
  });
}

}  // namespace kiln::generation
