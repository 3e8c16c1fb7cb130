find_package(CUDAToolkit REQUIRED)
file(GLOB callers ${torch_libraries}/libtorch_cuda*.so ${torch_libraries}/libc10_cuda.so
     ${torch_libraries}/libcaffe2_nvrtc.so)
add_custom_command(OUTPUT stubs.cc COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/write_stubs stubs.cc ${callers}
                   DEPENDS write_stubs ${callers} VERBATIM)

# It is null_driver/libcuda.so.1 in the build's folder, where no program finds it by chance.
add_library(null_driver SHARED libraries.cc null_gpu.cc runtime.cc stubs.cc)
set_target_properties(null_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1 UNITY_BUILD OFF
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/null_driver)
target_include_directories(null_driver PRIVATE ..)
target_include_directories(null_driver SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(null_driver PRIVATE nlohmann_json::nlohmann_json)

add_executable(cohort_null_driver_tests null_driver_test.cc)
target_compile_options(cohort_null_driver_tests PRIVATE -O0)
target_link_libraries(cohort_null_driver_tests PRIVATE cohort_policy cohort_cuda GTest::gtest_main)
