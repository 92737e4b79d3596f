# Compiles the calibrated model's coefficients in, as the device table is.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/data/coefficients.json)
file(READ ${PROJECT_SOURCE_DIR}/data/coefficients.json text)
file(CONFIGURE OUTPUT generated/coefficients.inc CONTENT "R\"json(@text@)json\"\n" @ONLY)

# What tools/fit and tools/score call. It is not installed.
add_library(steptime_fitting MODULE EXCLUDE_FROM_ALL tools/accuracy/binding.cpp)
target_include_directories(steptime_fitting PRIVATE .)
target_link_libraries(steptime_fitting PRIVATE steptime::core)
