ttrace_library(record STATIC)
target_link_libraries(ttrace_record PUBLIC ttrace_config PRIVATE fmt::fmt)
