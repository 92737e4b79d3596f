#include "estimator/report/text_layout.h"

#include <fmt/format.h>

#include <algorithm>

#include "steptime/report.h"

namespace steptime {
namespace {

std::size_t characters_in(std::string_view utf8) {
  return std::ranges::count_if(utf8, [](unsigned char c) { return (c & 0xC0U) != 0x80U; });
}

}  // namespace

std::string printable(std::string_view text) {
  std::string safe;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const auto c = static_cast<unsigned char>(text[i]);
    const auto next = i + 1 < text.size() ? static_cast<unsigned char>(text[i + 1]) : 0U;
    if (c < 0x20 || c == 0x7F) {
      safe += fmt::format("\\x{:02x}", c);
    } else if (c == 0xC2 && next >= 0x80 && next < 0xA0) {  // the second range of control characters
      safe += fmt::format("\\x{:02x}", next);
      ++i;
    } else {
      safe += text[i];
    }
  }
  return safe;
}

std::string table_text(const std::vector<Row>& rows, std::string_view alignment) {
  std::vector<std::size_t> widths;
  for (const Row& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], characters_in(printable(row[i])));
  }
  std::string text;
  for (const Row& row : rows) {
    std::string line;
    for (std::size_t i = 0; i < row.size(); ++i) {
      const std::string cell = printable(row[i]);
      const std::string padding(widths[i] - characters_in(cell), ' ');
      line += alignment[std::min(i, alignment.size() - 1)] == 'r' ? padding + cell : cell + padding;
      line += "   ";
    }
    text += line.substr(0, line.find_last_not_of(' ') + 1) + '\n';
  }
  return text;
}

std::string bullet_text(std::string_view text) {
  constexpr std::size_t width = 96;
  const std::string safe = printable(text);
  std::string_view rest = safe;
  std::string folded = "  - ";
  while (rest.size() > width) {
    std::size_t cut = rest.rfind(' ', width);
    if (cut == std::string_view::npos) cut = rest.find(' ');
    if (cut == std::string_view::npos) break;
    folded.append(rest.substr(0, cut)) += "\n    ";
    rest.remove_prefix(cut + 1);
  }
  return folded.append(rest) + '\n';
}

std::string headlines_text(const std::vector<std::string>& headlines) {
  std::string text;
  for (const std::string& headline : headlines) text += (text.empty() ? "! " : "; ") + headline;
  return text;
}

}  // namespace steptime
