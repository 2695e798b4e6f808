cmake_minimum_required(VERSION 3.16)
project(best_split CXX)

find_package(nccl-stub CONFIG REQUIRED)

add_executable(best_split best_split.cpp)
target_compile_features(best_split PRIVATE cxx_std_17)
target_link_libraries(best_split PRIVATE nccl-stub::nccl)
