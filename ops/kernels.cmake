# The kernels and their two bindings. The test build with emulated CUDA shares this recipe.
set(ROISERVE_CSRC ${CMAKE_CURRENT_LIST_DIR}/csrc)
file(GLOB ROISERVE_CUDA_SOURCES CONFIGURE_DEPENDS ${ROISERVE_CSRC}/cuda/*.cu)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# Adds `kernels`, and on it `_kernels` for Python and `roiserve_ort` for ONNX Runtime.
# The arguments go to nanobind.
function(roiserve_add_kernels)
  file(GLOB cpu_sources CONFIGURE_DEPENDS ${ROISERVE_CSRC}/cpu/*.cpp)
  add_library(kernels STATIC ${cpu_sources})
  target_include_directories(kernels PUBLIC ${ROISERVE_CSRC})
  # A fused multiply-add can move a bin's edge by a cell, or an IoU across its threshold. Without
  # them, every instruction set and the GPU agree on both.
  target_compile_options(kernels PUBLIC
    "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-ffp-contract=off;-fno-trapping-math;-fno-math-errno;-fopenmp-simd>"
    "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--threads=0;-lineinfo>")
  # A convolution has no such edges, so it may use fused multiply-adds.
  set_source_files_properties(${ROISERVE_CSRC}/cpu/winograd.cpp ${ROISERVE_CSRC}/cpu/deform_conv.cpp
    PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)

  file(GLOB python_sources CONFIGURE_DEPENDS ${ROISERVE_CSRC}/bindings/python/*.cpp)
  nanobind_add_module(_kernels NB_SUPPRESS_WARNINGS ${ARGN} ${python_sources})
  target_link_libraries(_kernels PRIVATE kernels ${CMAKE_DL_LIBS})

  file(GLOB ort_sources CONFIGURE_DEPENDS ${ROISERVE_CSRC}/bindings/onnxruntime/*.cpp)
  add_library(roiserve_ort MODULE ${ort_sources})
  target_link_libraries(roiserve_ort PRIVATE kernels)
  # ONNX Runtime unloads a library with its session, but other sessions may share the operators.
  target_link_options(roiserve_ort PRIVATE LINKER:-z,nodelete LINKER:--exclude-libs,ALL)
endfunction()
