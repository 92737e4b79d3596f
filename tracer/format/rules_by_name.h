// A table of functions by the names of ATen's operators.
#pragma once

#include <map>
#include <stdexcept>

#include "steptime/operator_traits.h"
#include "tracer/format/text.h"

namespace steptime {

template <class Rule>
class RulesByName {
 public:
  // `names` is a literal of operator names, without "aten::", between spaces. Throws on a duplicate.
  void add(std::string_view names, Rule rule) {
    for (const std::string_view name : split(names, ' ')) {
      if (!rules_.emplace(name, rule).second) throw std::logic_error("two rules for " + std::string(name));
    }
  }

  // An in-place operator with no entry of its own takes that of its functional form. Null if neither has one.
  [[nodiscard]] Rule find(std::string_view operator_name) const {
    if (!has_trait(operator_name, Trait::aten)) return nullptr;
    const std::string_view name = without_aten(operator_name);
    auto found = rules_.find(name);
    if (found == rules_.end() && name.ends_with('_')) found = rules_.find(name.substr(0, name.size() - 1));
    return found == rules_.end() ? nullptr : found->second;
  }

 private:
  std::map<std::string_view, Rule> rules_;
};

}  // namespace steptime
