# Shared, because the part that is built for the user's torch links to it after installation.
ttrace_library(core SHARED)
set_target_properties(ttrace_core PROPERTIES OUTPUT_NAME ttrace)
target_include_directories(ttrace_core PRIVATE src)
target_link_libraries(ttrace_core PRIVATE
  HDF5::HDF5 PkgConfig::HWY PkgConfig::XXHASH fmt::fmt nlohmann_json::nlohmann_json)

# On x86, most builds of xxHash can choose AVX2 or AVX-512 at run time.
include(CheckSymbolExists)
set(CMAKE_REQUIRED_LIBRARIES PkgConfig::XXHASH)
check_symbol_exists(XXH3_64bits_withSeed_dispatch xxh_x86dispatch.h TTRACE_XXHASH_DISPATCHES)
if(TTRACE_XXHASH_DISPATCHES)
  set_source_files_properties(src/checksum.cpp PROPERTIES COMPILE_DEFINITIONS TTRACE_XXHASH_DISPATCHES)
endif()

# A product that the compiler fuses with a sum would keep equal addends from cancelling.
set_source_files_properties(src/difference.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
