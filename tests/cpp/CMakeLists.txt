find_package(GTest REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_executable(ttrace_tests ${sources})
# Compiling takes longer than running, so the headers are read once and nothing is optimized.
set_target_properties(ttrace_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(ttrace_tests PRIVATE -O0)
target_compile_definitions(ttrace_tests PRIVATE TTRACE_TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data")
target_include_directories(ttrace_tests PRIVATE ${PROJECT_SOURCE_DIR}/libttrace/store/src)
target_link_libraries(ttrace_tests PRIVATE ttrace_fuzz HDF5::HDF5 GTest::gtest_main)

# The kernel is tested on each instruction set, which Highway selects.
target_link_libraries(ttrace_tests PRIVATE PkgConfig::HWY)

# The sinks need no torch. Their tests are also a program of their own, for ThreadSanitizer.
set(sinks background_writer host_memory memory_sink sink)
list(TRANSFORM sinks REPLACE ".+" "${PROJECT_SOURCE_DIR}/collect/src/\\0.cpp")
add_executable(ttrace_sink_tests EXCLUDE_FROM_ALL sink_test.cpp)
target_link_libraries(ttrace_sink_tests PRIVATE ttrace_core GTest::gtest_main)
foreach(target ttrace_tests ttrace_sink_tests)
  target_sources(${target} PRIVATE ${sinks})
  target_include_directories(${target} PRIVATE support ${PROJECT_SOURCE_DIR}/collect/include)
endforeach()

add_test(NAME ttrace_tests COMMAND ttrace_tests --gtest_brief=1)
# The tests write thousands of small files, and a disk would make them wait for each sync.
if(IS_DIRECTORY /dev/shm)
  set_tests_properties(ttrace_tests PROPERTIES ENVIRONMENT TMPDIR=/dev/shm)
endif()
