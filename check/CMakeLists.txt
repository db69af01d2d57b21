add_subdirectory(config)
add_subdirectory(record)

ttrace_library(check STATIC)
target_compile_definitions(ttrace_check PUBLIC TTRACE_VERSION="${PROJECT_VERSION}")
target_link_libraries(ttrace_check PUBLIC ttrace_record PRIVATE fmt::fmt)
