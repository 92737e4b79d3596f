#include "tracer/format/json_reader.h"

#include <fmt/format.h>

#include <cmath>

#include "steptime/error.h"

namespace steptime {

void check_json_size(std::string_view text, std::string_view origin) {
  const auto refuse = [&](std::string_view cause) { return InputError(fmt::format("{}: {}", origin, cause)); };
  int depth = 0;
  std::size_t values = 1;
  bool in_string = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (c == '\\') ++i;
    } else if (c == '[' || c == '{') {
      ++values;
      if (++depth > max_json_depth)
        throw refuse(fmt::format("nested deeper than the limit of {} levels", max_json_depth));
    } else if (c == ']' || c == '}') {
      --depth;
    } else if (c == ',') {
      ++values;
    }
  }
  if (values > max_json_values) throw refuse(fmt::format("holds more than the limit of {} values", max_json_values));
  // The parser aborts where memory runs out, as freeing its tree allocates. So the room is tried for first.
  constexpr std::size_t most_bytes_for_a_value = 200;
  void* room = ::operator new((values * most_bytes_for_a_value) + (3 * text.size()), std::nothrow);
  if (room == nullptr) throw refuse("this machine has too little memory to read it");
  ::operator delete(room);
}

nlohmann::json parse_json(std::string_view text, std::string_view origin) {
  const auto refuse = [&](std::string_view cause) { return InputError(fmt::format("{}: {}", origin, cause)); };
  if (text.find_first_not_of(" \t\r\n") == std::string_view::npos) throw refuse("the file is empty");
  check_json_size(text, origin);
  try {
    return nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/true, /*ignore_comments=*/true);
  } catch (const nlohmann::json::parse_error& error) {
    if (error.byte > text.size()) throw refuse("the file is truncated: its JSON ends early");
    const auto line = 1 + std::count(text.begin(), text.begin() + static_cast<std::ptrdiff_t>(error.byte) - 1, '\n');
    const std::string_view what = error.what();
    const std::size_t start = what.find(" - ") + 3;
    throw refuse(
        fmt::format("not valid JSON at line {}: {}", line, what.substr(start, what.find("; last read") - start)));
  } catch (const nlohmann::json::out_of_range&) {
    throw refuse("holds a number too large to read");
  }
}

nlohmann::json parse_document(std::string_view text, std::string_view origin, std::string_view format,
                              int newest_version) {
  nlohmann::json document = parse_json(text, origin);
  if (!document.contains("format") || document["format"] != format) {
    std::string found = fmt::format(R"(it has no "format": "{}")", format);
    if (document.contains("format") && document["format"].is_string()) {
      found = fmt::format("it is a {} file", document["format"].get<std::string>());
    } else if (document.contains("traceEvents")) {
      found = "it is a profiler file";
    }
    throw InputError(fmt::format("{}: not a {} file: {}", origin, format, found));
  }
  const int version = JsonNode(document, origin)["version"].small_integer(1);
  if (version > newest_version) {
    throw InputError(fmt::format("{}: format version {} is newer than this steptime reads (up to {}); upgrade steptime",
                                 origin, version, newest_version));
  }
  return document;
}

std::optional<JsonNode> JsonNode::find(std::string_view key) const {
  if (!value_->is_object()) fail("must be an object");
  const auto found = value_->find(key);
  if (found == value_->end() || found->is_null()) return std::nullopt;
  return JsonNode(*found, this, found.key(), 0);
}

JsonNode JsonNode::operator[](std::string_view key) const {
  if (auto found = find(key)) return *found;
  fail(fmt::format("lacks \"{}\"", key));
}

std::size_t JsonNode::size() const {
  if (!value_->is_array()) fail("must be a list");
  return value_->size();
}

JsonNode JsonNode::at(std::size_t index) const {
  if (index >= size()) fail(fmt::format("must have at least {} entries", index + 1));
  return {(*value_)[index], this, {}, index};
}

const std::string& JsonNode::text() const {
  if (!value_->is_string()) fail("must be text");
  return value_->get_ref<const std::string&>();
}

std::map<std::string, std::string> JsonNode::texts() const {
  std::map<std::string, std::string> texts;
  for (const auto& entry : raw().items()) texts[entry.key()] = (*this)[entry.key()].text();
  return texts;
}

bool JsonNode::flag() const {
  if (!value_->is_boolean()) fail("must be true or false");
  return value_->get<bool>();
}

double JsonNode::number(double low, double high) const {
  if (!value_->is_number()) fail(value_->is_string() ? "must be a number, without quotes" : "must be a number");
  const auto value = value_->get<double>();
  if (value < low || value > high) fail(fmt::format("is {}, but must be from {} to {}", value, low, high));
  return value;
}

std::int64_t JsonNode::integer(std::int64_t low, std::int64_t high) const {
  const double value = number(static_cast<double>(low), static_cast<double>(high));
  if (value != std::floor(value)) fail("must be a whole number");
  return value_->get<std::int64_t>();
}

void JsonNode::fail(std::string_view problem) const {
  std::string path;
  const JsonNode* node = this;
  for (; node->parent_ != nullptr; node = node->parent_) {
    path.insert(0, node->key_.empty() ? fmt::format("[{}]", node->index_) : fmt::format(".{}", node->key_));
  }
  throw InputError(fmt::format("{}: {} {}", node->key_, path.empty() ? "the file" : path.substr(1), problem));
}

}  // namespace steptime
