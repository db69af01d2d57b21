ttrace_library(store OBJECT)
target_include_directories(ttrace_store PRIVATE src)
target_link_libraries(ttrace_store PUBLIC ttrace_kernels PRIVATE HDF5::HDF5 fmt::fmt nlohmann_json::nlohmann_json)
