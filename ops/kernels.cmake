# The module that `roiserve_ops` imports. The test build with emulated CUDA shares this recipe.
set(ROISERVE_CSRC ${CMAKE_CURRENT_LIST_DIR}/csrc)
set(ROISERVE_CUDA_SOURCES ${ROISERVE_CSRC}/cuda/pooling.cu ${ROISERVE_CSRC}/cuda/selection.cu)

set(CMAKE_CXX_STANDARD 20)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

function(roiserve_add_kernels)
  nanobind_add_module(_kernels NOMINSIZE NB_SUPPRESS_WARNINGS ${ARGN}
    ${ROISERVE_CSRC}/bindings/python.cpp
    ${ROISERVE_CSRC}/cpu/pooling.cpp
    ${ROISERVE_CSRC}/cpu/selection.cpp)
  target_include_directories(_kernels PRIVATE ${ROISERVE_CSRC})
  target_link_libraries(_kernels PRIVATE ${CMAKE_DL_LIBS})
  # A fused multiply-add can move a bin's edge by a cell, or an IoU across its threshold. Without
  # them, every instruction set and the GPU agree on both.
  target_compile_options(_kernels PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-ffp-contract=off;-fno-trapping-math;-fopenmp-simd>"
    "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--threads=0;-lineinfo>")
endfunction()
