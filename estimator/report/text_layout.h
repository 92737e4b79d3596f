// Plain-text tables and paragraphs.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace steptime {

using Row = std::vector<std::string>;

// `alignment` has an 'l' or an 'r' for each column; further columns take its last letter.
[[nodiscard]] std::string table_text(const std::vector<Row>& rows, std::string_view alignment);

// An item of a list, folded to the width of a terminal.
[[nodiscard]] std::string bullet_text(std::string_view text);

// "! sizes assumed; tight fit", for the end of a row. Empty where there are none.
[[nodiscard]] std::string headlines_text(const std::vector<std::string>& headlines);

}  // namespace steptime
