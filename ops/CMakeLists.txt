cmake_minimum_required(VERSION 3.24)
project(roiserve_ops LANGUAGES CXX)

include(kernels.cmake)
roiserve_add_kernels()
install(TARGETS _kernels LIBRARY DESTINATION roiserve_ops)

include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  message(WARNING "nvcc was not found, so roiserve's kernels are built for the CPU only.")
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
target_sources(_kernels PRIVATE ${ROISERVE_CUDA_SOURCES})
target_compile_definitions(_kernels PRIVATE ROISERVE_CUDA)
# The runtime is static, so that the module also imports on a machine with no driver.
set_target_properties(_kernels PROPERTIES
  CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}")
