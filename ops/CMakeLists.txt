cmake_minimum_required(VERSION 3.24)
project(roiserve_ops LANGUAGES CXX)

include(kernels.cmake)
roiserve_add_kernels()
install(TARGETS _kernels LIBRARY DESTINATION roiserve_ops)
install(TARGETS roiserve_ort LIBRARY DESTINATION roiserve_ort)

include(CheckLanguage)
check_language(CUDA)
if(CMAKE_CUDA_COMPILER)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_version)
endif()
if(NOT nvcc_version MATCHES "release ([0-9]+)" OR CMAKE_MATCH_1 LESS 12)
  message(WARNING "Found no nvcc 12 or later, so roiserve's kernels are built for the CPU only.")
  return()
endif()

# CUDAARCHS in the environment overrides this list. The last entry also embeds PTX, for later cards.
if(NOT DEFINED ENV{CUDAARCHS})
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known_cards)
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 89-real)
  if(known_cards MATCHES "sm_120")
    list(APPEND CMAKE_CUDA_ARCHITECTURES 90-real 100-real 120)
  else()
    list(APPEND CMAKE_CUDA_ARCHITECTURES 90)
  endif()
endif()
enable_language(CUDA)
target_sources(kernels PRIVATE ${ROISERVE_CUDA_SOURCES})
target_compile_definitions(kernels PUBLIC ROISERVE_CUDA)
# The runtime is static, so that the libraries also load on a machine with no driver.
set_target_properties(kernels _kernels roiserve_ort PROPERTIES
  CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}")

# The module says what it was built for, so that the server can compare that with its GPU.
set(built_for ${CMAKE_CUDA_ARCHITECTURES})
if(built_for MATCHES "^(native|all|all-major)$")  # CMake keeps a list for each of these words
  string(MAKE_C_IDENTIFIER ${built_for} word)
  string(TOUPPER ${word} word)
  set(built_for ${CMAKE_CUDA_ARCHITECTURES_${word}})
endif()
list(JOIN built_for " " built_for)
string(REGEX MATCH "^[0-9]+" cuda_version ${CMAKE_CUDA_COMPILER_VERSION})
target_compile_definitions(_kernels PRIVATE
  ROISERVE_CUDA_ARCHITECTURES="${built_for}" ROISERVE_CUDA_VERSION=${cuda_version})
