cmake_minimum_required(VERSION 3.24)
project(qcaffe LANGUAGES CXX)

option(CAFFE_WERROR "Treat compiler warnings as errors" OFF)
option(CAFFE_BUILD_TESTS "Build the C++ tests, which need Boost's headers" OFF)
option(CAFFE_SANITIZED "The flags ask for sanitizers, without which the module cannot be loaded" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

add_library(settings INTERFACE)
target_include_directories(settings INTERFACE include src)
target_compile_options(settings INTERFACE
  -Wall -Wextra -Wno-psabi -Wno-missing-braces $<$<BOOL:${CAFFE_WERROR}>:-Werror>
  -ffp-contract=fast -fno-math-errno -fno-trapping-math -fno-semantic-interposition
  # __FILE__ becomes the name by which NVRTC includes the installed copy.
  -fmacro-prefix-map=${PROJECT_SOURCE_DIR}/include/= -fmacro-prefix-map=${PROJECT_SOURCE_DIR}/src/=)

# A shared library, so that no linker can drop a layer's registration.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER sources EXCLUDE REGEX "/src/(python/[^/]*|backend/cpu/(real_)?kernels.cpp)$")
add_library(qcaffe SHARED ${sources})
target_link_libraries(qcaffe PUBLIC settings PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_precompile_headers(qcaffe PRIVATE
  <algorithm> <functional> <map> <memory> <mutex> <sstream> <unordered_map> <unordered_set>
  <variant> <vector>)

function(add_cpu_kernels name)
  add_library(kernels_${name} OBJECT src/backend/cpu/kernels.cpp src/backend/cpu/real_kernels.cpp)
  target_link_libraries(kernels_${name} PRIVATE settings)
  target_compile_definitions(kernels_${name} PRIVATE
    CAFFE_KERNELS=k${name}Kernels CAFFE_REAL_KERNELS=k${name}RealKernels)
  target_compile_options(kernels_${name} PRIVATE ${ARGN})
  target_link_libraries(qcaffe PRIVATE kernels_${name})
endfunction()

add_cpu_kernels(Baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_kernels(Avx2 -mavx2 -mfma)
  add_cpu_kernels(Avx512 -mavx512f -mavx512vl -mavx512dq -mavx512bw -mfma)
endif()

file(GLOB bindings CONFIGURE_DEPENDS src/python/*.cpp)
nanobind_add_module(_core NB_DOMAIN qcaffe NB_SUPPRESS_WARNINGS ${bindings})
target_link_libraries(_core PRIVATE qcaffe)
set_target_properties(_core PROPERTIES INSTALL_RPATH $<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>)
if(NOT CAFFE_SANITIZED)
  nanobind_add_stub(core_stub MODULE _core OUTPUT _core.pyi DEPENDS _core
    PYTHON_PATH $<TARGET_FILE_DIR:_core>)
  install(FILES ${PROJECT_BINARY_DIR}/_core.pyi DESTINATION caffe)
endif()

install(TARGETS _core qcaffe LIBRARY DESTINATION caffe)
# NVRTC compiles the GPU kernels from these at run time.
install(DIRECTORY include/ src/core src/layers src/net src/ops DESTINATION caffe/include)
install(DIRECTORY src/backend/cuda DESTINATION caffe/include/backend)

if(CAFFE_BUILD_TESTS)
  find_path(BOOST_INCLUDE_DIR boost/test/included/unit_test.hpp REQUIRED)
  file(GLOB test_sources CONFIGURE_DEPENDS tests/cpp/*.cpp)
  add_executable(cpp_tests ${test_sources})
  target_include_directories(cpp_tests SYSTEM PRIVATE ${BOOST_INCLUDE_DIR})
  target_link_libraries(cpp_tests PRIVATE qcaffe)
  set_source_files_properties(tests/cpp/main.cpp PROPERTIES COMPILE_OPTIONS -O0)
endif()
