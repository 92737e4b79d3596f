// Which values make a valid and typical input for an operator. Free of LibTorch.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "steptime/operator.h"

namespace steptime {

enum class Pattern : std::uint8_t {
  reals,       // uniform from low to high
  integers,    // uniform from low to high, which is left out
  constant,    // low
  some_true,   // as many as high, at random places
  starts,      // of equal parts of high, anew after each period: 0, 4, 8 for 12
  ends,        // 4, 8, 12
  boundaries,  // 0, 6, 12
  lengths,     // 4, 4, 4
};

struct InputValues {
  Pattern pattern = Pattern::reals;
  double low = 0;
  double high = 1;
  std::int64_t period = 1;

  [[nodiscard]] std::string text() const;

  bool operator==(const InputValues&) const = default;
};

// For one tensor of an argument; `position` is its place in a list. Throws InputError where the operator's other
// arguments are not what its name leads one to expect.
[[nodiscard]] InputValues input_values(const Operator& op, std::string_view argument, std::size_t position,
                                       const TensorMeta& tensor);

}  // namespace steptime
