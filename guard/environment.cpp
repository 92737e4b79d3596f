#include "guard/environment.h"

#include <algorithm>

namespace steptime::guard {

Words words_of(const char* const* array) {
  Words words;
  for (; array != nullptr && *array != nullptr; ++array) words.emplace_back(*array);
  return words;
}

std::vector<char*> array_of(const Words& words) {
  std::vector<char*> array;
  for (const std::string& word : words) array.push_back(const_cast<char*>(word.c_str()));
  array.push_back(nullptr);
  return array;
}

std::string take_variable(Words& environment, const std::string& name) {
  const auto is_it = [&](const std::string& entry) { return entry.starts_with(name + '='); };
  const auto found = std::ranges::find_if(environment, is_it);
  std::string value = found == environment.end() ? "" : found->substr(name.size() + 1);
  std::erase_if(environment, is_it);
  return value;
}

Words guarded_environment(const Store& store, Words environment) {
  const Settings& settings = store.settings();
  // This library comes last, so that any other that wraps the same functions calls it in turn.
  std::string libraries = take_variable(environment, "LD_PRELOAD");
  if (libraries.find(settings.library) == std::string::npos)
    libraries += (libraries.empty() ? "" : ":") + settings.library;
  std::string modules = take_variable(environment, "PYTHONPATH");
  if (!modules.starts_with(settings.python_start))
    modules = settings.python_start + (modules.empty() ? "" : ":") + modules;
  take_variable(environment, store_variable);
  environment.insert(environment.end(), {"LD_PRELOAD=" + libraries, "PYTHONPATH=" + modules,
                                         std::string(store_variable) + '=' + store.root()});
  return environment;
}

}  // namespace steptime::guard
