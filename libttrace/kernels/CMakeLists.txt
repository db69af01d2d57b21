ttrace_library(kernels OBJECT)
target_include_directories(ttrace_kernels PRIVATE src)
target_link_libraries(ttrace_kernels PUBLIC ttrace_tensor PRIVATE PkgConfig::HWY PkgConfig::XXHASH)

# On x86, most builds of xxHash can choose AVX2 or AVX-512 at run time.
include(CheckSymbolExists)
set(CMAKE_REQUIRED_LIBRARIES PkgConfig::XXHASH)
check_symbol_exists(XXH3_64bits_withSeed_dispatch xxh_x86dispatch.h TTRACE_XXHASH_DISPATCHES)
if(TTRACE_XXHASH_DISPATCHES)
  set_source_files_properties(src/checksum.cpp PROPERTIES COMPILE_DEFINITIONS TTRACE_XXHASH_DISPATCHES)
endif()

# A fused multiply-add would keep equal addends from cancelling exactly.
set_source_files_properties(src/difference.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
