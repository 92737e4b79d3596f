#pragma once

#include "steptime/device.h"
#include "tracer/format/json_reader.h"

namespace steptime {

// Throws InputError, naming the field, for a figure that can only be in the wrong unit.
void check_units(const JsonNode& file, const Device& device);

}  // namespace steptime
