add_executable(ttrace_generate generator/main.cpp generator/step.cpp generator/values.cpp)
target_link_libraries(ttrace_generate PRIVATE ttrace_core)
# Before GCC 12, and for loops of unknown length after it, -O2 does not vectorize.
target_compile_options(ttrace_generate PRIVATE -ftree-vectorize)

add_executable(ttrace_read programs/read_files.cpp)
target_link_libraries(ttrace_read PRIVATE Threads::Threads)

add_executable(ttrace_bench_kernel programs/kernel.cpp)
target_link_libraries(ttrace_bench_kernel PRIVATE ttrace_core)
