ttrace_library(parallel OBJECT)
target_link_libraries(ttrace_parallel PUBLIC ttrace_tensor PRIVATE ttrace_kernels fmt::fmt nlohmann_json::nlohmann_json Threads::Threads)
