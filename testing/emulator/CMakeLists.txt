# Both libraries again, under ASan and UBSan, with the .cu files compiled against the emulator.
cmake_minimum_required(VERSION 3.24)
project(roiserve_emulated LANGUAGES CXX)

set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
add_link_options(${sanitizers})
include(../../ops/kernels.cmake)
include_directories(.)

# Most of the time for nanobind and the bindings goes on headers, which this reads only once.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

roiserve_add_kernels(NB_DOMAIN emulated NOSTRIP NOMINSIZE)
target_sources(kernels PRIVATE grid.cpp ${ROISERVE_CUDA_SOURCES})
set_source_files_properties(${ROISERVE_CUDA_SOURCES} PROPERTIES LANGUAGE CXX)
target_compile_definitions(kernels PUBLIC ROISERVE_CUDA ROISERVE_EMULATED)
target_compile_options(kernels PUBLIC ${sanitizers} -g1 -Wno-unknown-pragmas)
target_compile_options(kernels PRIVATE -O1)  # the bindings would only compile more slowly
set_target_properties(kernels PROPERTIES UNITY_BUILD OFF)  # their private names would collide

add_executable(self_test self_test.cpp grid.cpp)
target_compile_options(self_test PRIVATE ${sanitizers})
