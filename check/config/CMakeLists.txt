ttrace_library(config STATIC)
target_link_libraries(ttrace_config PUBLIC ttrace_report PRIVATE fmt::fmt yaml-cpp::yaml-cpp)
