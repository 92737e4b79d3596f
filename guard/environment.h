// A program's arguments and environment, and the variables by which the guard reaches each descendant.
#pragma once

#include "guard/store.h"

namespace steptime::guard {

using Words = std::vector<std::string>;

// From an array that ends with a null, and to one, which points into the words.
[[nodiscard]] Words words_of(const char* const* array);
[[nodiscard]] std::vector<char*> array_of(const Words& words);

// Takes the variable out, and gives its value.
std::string take_variable(Words& environment, const std::string& name);

// With the guard's variables, however the script has changed or emptied it.
[[nodiscard]] Words guarded_environment(const Store& store, Words environment);

}  // namespace steptime::guard
