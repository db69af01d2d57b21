add_subdirectory(config)

ttrace_library(check STATIC)
target_link_libraries(ttrace_check PUBLIC ttrace_config ttrace_report PRIVATE fmt::fmt)
