// Checked reading of the project's JSON files. Every fault becomes an InputError that names its place.
#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

namespace steptime {

constexpr int max_json_depth = 64;
constexpr std::size_t max_json_values = 10'000'000;  // a trace with a thousand distinct operators has about 50,000

// Call it before parsing a user's text, as each value takes up to a hundred times its size there. Throws InputError.
void check_json_size(std::string_view text, std::string_view origin);

// Throws InputError, naming the origin.
[[nodiscard]] nlohmann::json parse_json(std::string_view text, std::string_view origin);

// Parses a file that must declare this "format", in a "version" from 1 to `newest_version`.
[[nodiscard]] nlohmann::json parse_document(std::string_view text, std::string_view origin, std::string_view format,
                                            int newest_version);

// A value and the way to it. A node refers to its parent, which must outlive it.
class JsonNode {
 public:
  JsonNode(const nlohmann::json& root, std::string_view origin) : value_(&root), key_(origin) {}

  [[nodiscard]] JsonNode operator[](std::string_view key) const;
  [[nodiscard]] JsonNode at(std::size_t index) const;
  [[nodiscard]] std::optional<JsonNode> find(std::string_view key) const;  // null counts as absent
  [[nodiscard]] std::size_t size() const;                                  // of a list

  [[nodiscard]] const std::string& text() const;
  [[nodiscard]] std::map<std::string, std::string> texts() const;  // an object's, by key
  [[nodiscard]] bool flag() const;
  [[nodiscard]] double number(double low, double high) const;
  [[nodiscard]] std::int64_t integer(std::int64_t low, std::int64_t high) const;
  [[nodiscard]] int small_integer(int low = 0, int high = std::numeric_limits<int>::max()) const {
    return static_cast<int>(integer(low, high));
  }
  [[nodiscard]] int index_below(std::size_t count) const { return small_integer(0, static_cast<int>(count) - 1); }

  // The enumerator, from 0 to `last`, whose name_of() is this text.
  template <class Enum>
  [[nodiscard]] Enum named(Enum last) const {
    for (int i = 0; i <= static_cast<int>(last); ++i) {
      if (name_of(static_cast<Enum>(i)) == text()) return static_cast<Enum>(i);
    }
    fail("has the unknown value '" + text() + "'");
  }

  template <class Read>
  [[nodiscard]] auto list(const Read& read) const {
    std::vector<std::decay_t<decltype(read(*this))>> items;
    items.reserve(size());
    for (std::size_t i = 0; i < size(); ++i) items.push_back(read(at(i)));
    return items;
  }

  // A member that is a list. It is empty where it is absent.
  template <class Read>
  [[nodiscard]] auto optional_list(std::string_view key, const Read& read) const {
    const std::optional<JsonNode> member = find(key);
    return member ? member->list(read) : decltype(list(read))();
  }

  [[nodiscard]] const nlohmann::json& raw() const { return *value_; }
  [[noreturn]] void fail(std::string_view problem) const;

 private:
  JsonNode(const nlohmann::json& value, const JsonNode* parent, std::string_view key, std::size_t index)
      : value_(&value), parent_(parent), key_(key), index_(index) {}

  const nlohmann::json* value_;
  const JsonNode* parent_ = nullptr;
  std::string_view key_;  // empty for a list's element
  std::size_t index_ = 0;
};

}  // namespace steptime
