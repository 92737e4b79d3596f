# The guard over files and the network. Every program that a script starts preloads it, so it is a library of its own,
# which needs nothing but the C library. The core shares the part that makes and reads its store.
file(GLOB store_sources CONFIGURE_DEPENDS guard/*.cpp)
file(GLOB preload_sources CONFIGURE_DEPENDS guard/preload/*.cpp python/binding/guard_binding.cpp)
add_library(guard_store OBJECT ${store_sources})
add_library(steptime_guard SHARED ${preload_sources})
foreach(target guard_store steptime_guard)
  target_include_directories(${target} PRIVATE .)
  # The dlopen() in program_calls.cpp relies on -O2, and fortified headers would rename the functions that it defines.
  target_compile_options(${target} PRIVATE -O2 -fvisibility=hidden -U_FORTIFY_SOURCE)
endforeach()
find_package(Threads REQUIRED)
target_link_libraries(steptime_guard PRIVATE guard_store ${CMAKE_DL_LIBS} Threads::Threads)
target_link_options(steptime_guard PRIVATE LINKER:-Bsymbolic,-z,now,-z,nodelete
                    LINKER:--version-script=${PROJECT_SOURCE_DIR}/guard/preload/exports.map)
# With the system's libstdc++ loaded first, a program that brings a newer one would fail.
include(CheckLinkerFlag)
check_linker_flag(CXX -static-libstdc++ has_static_runtime)
if(has_static_runtime)
  target_link_options(steptime_guard PRIVATE -static-libstdc++ LINKER:--exclude-libs,ALL)
endif()
install(TARGETS steptime_guard DESTINATION lib)
install(FILES python/binding/guard_seam.h DESTINATION share/steptime/src/python/binding)
install(FILES python/start/sitecustomize.py DESTINATION lib/start)
