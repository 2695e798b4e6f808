# For find_package(nccl-stub CONFIG), with this folder in CMAKE_PREFIX_PATH. Link to nccl-stub::nccl.
set(nccl-stub_VERSION @VERSION@)
if(NOT TARGET nccl-stub::nccl)
  add_library(nccl-stub::nccl SHARED IMPORTED)
  set_target_properties(nccl-stub::nccl PROPERTIES
    IMPORTED_LOCATION "${CMAKE_CURRENT_LIST_DIR}/libnccl.so.2"
    IMPORTED_SONAME libnccl.so.2
    INTERFACE_INCLUDE_DIRECTORIES "${CMAKE_CURRENT_LIST_DIR}")
endif()
