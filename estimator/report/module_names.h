#pragma once

#include <string>
#include <string_view>

namespace steptime {

// The row of a report that a module belongs to: "layers.0.mlp" and "layers.31.mlp" are one, "layers.*.mlp". A last
// index stays, as it tells a Sequential's layers apart.
[[nodiscard]] std::string module_row(std::string_view name);

}  // namespace steptime
