// The calling convention of the functions that the Python package reaches through ctypes.
// No Python header is involved, so a user needs only a compiler, and one build serves every Python version.
#pragma once

#include <cstdint>
#include <exception>
#include <string>

#include "steptime/error.h"

namespace steptime {

template <class T>
struct Array {
  const T* data;
  std::size_t size;

  [[nodiscard]] const T* begin() const { return data; }
  [[nodiscard]] const T* end() const { return data + size; }
};

enum class CallFailure : std::uint8_t { none, input_error, other_error };

// How this thread's last call ended. Its text, a result or an error's message, lasts until the next call.
struct LastCall {
  CallFailure failure = CallFailure::none;
  std::string text;
};
LastCall& last_call();

// Runs `action` and returns its result, with a string as a C string. No exception may cross into Python, so one is
// noted in last_call(), and the result is then empty.
template <class Action>
auto attempt(const Action& action) noexcept {
  using Result = decltype(action());
  if constexpr (std::is_void_v<Result>) {
    attempt([&] { return action(), true; });
  } else if constexpr (std::is_same_v<Result, std::string>) {
    return attempt([&] { return (last_call().text = action()).c_str(); });
  } else {
    try {
      Result result = action();
      last_call().failure = CallFailure::none;
      return result;
    } catch (const InputError& error) {
      last_call() = {CallFailure::input_error, error.what()};
    } catch (const std::exception& error) {
      last_call() = {CallFailure::other_error, error.what()};
    }
    return Result();
  }
}

}  // namespace steptime
