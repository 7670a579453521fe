cmake_minimum_required(VERSION 3.26)
project(jax_ops LANGUAGES CXX)

set(JAX_OPS_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO for wherever nvcc exists")
set(JAX_OPS_CODE "sm_80,sm_90,compute_80" CACHE STRING "What the compute_80 PTX is built into")

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
include(sources.cmake)
find_python_package(JAXLIB jaxlib)
find_python_package(TOOLKIT nvidia.cu13)

set(CMAKE_CXX_STANDARD 20)
pybind11_add_module(_native NO_EXTRAS module.cc ffi/bind.cc ops/split/host.cc ${JAX_OPS_PLANS})
target_include_directories(_native PRIVATE .)
target_include_directories(_native SYSTEM PRIVATE ${JAXLIB}/include)
target_compile_options(_native PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wno-missing-field-initializers>)

if(JAX_OPS_CUDA AND EXISTS "${TOOLKIT}/bin/nvcc")
  set(CMAKE_CUDA_COMPILER ${TOOLKIT}/bin/nvcc)
  set(CMAKE_CUDA_FLAGS "${CMAKE_CUDA_FLAGS} -L${TOOLKIT}/lib")
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  enable_language(CUDA)
  target_sources(_native PRIVATE device/runtime.cu ${JAX_OPS_HANDLERS} ${JAX_OPS_KERNELS})
  target_compile_definitions(_native PRIVATE JAX_OPS_CUDA)
  # One PTX pass serves every GPU, and the driver compiles it for those newer than the list.
  target_compile_options(_native PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:
    "--generate-code=arch=compute_80,code=[${JAX_OPS_CODE}]" --expt-relaxed-constexpr>)
  # A static runtime lets the module load where there is no driver.
  set_target_properties(_native PROPERTIES CUDA_ARCHITECTURES OFF CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY Static)
elseif(JAX_OPS_CUDA AND NOT JAX_OPS_CUDA STREQUAL AUTO)
  message(FATAL_ERROR "JAX_OPS_CUDA is ON, but the nvidia-cuda-nvcc package is not installed")
else()
  message(STATUS "Building without the CUDA kernels")
endif()

install(TARGETS _native LIBRARY DESTINATION jax_ops)
