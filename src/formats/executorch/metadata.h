#pragma once

#include <string_view>

namespace kiln::pte {

/// In a language model that Kiln wrote, this method gives the metadata, tokenizer included, as a JSON object.
constexpr std::string_view kMetadataMethod = "kiln_metadata";

}  // namespace kiln::pte
