add_library(train STATIC convolution.cc cpu_device.cc dataset.cc idx.cc model.cc reporter.cc trainer.cc)
target_link_libraries(train PUBLIC rank
  PRIVATE ${DNNL_LIBRARY} OpenMP::OpenMP_CXX PkgConfig::deflate)
# The update must give the same bits on every host, so nothing is fused unless it asks to be.
set_source_files_properties(cpu_device.cc PROPERTIES COMPILE_OPTIONS "-O3;-ffp-contract=off;-fno-trapping-math")
set_source_files_properties(convolution.cc PROPERTIES COMPILE_OPTIONS "-O3;-ffp-contract=fast;-fno-trapping-math")

if(ROLLCALL_HAS_CUDA)
  set(image ${CMAKE_CURRENT_BINARY_DIR}/kernels.fatbin)
  add_custom_command(
    OUTPUT ${image}
    COMMAND ${NVCC} -fatbin -std=c++17 -arch=all-major --fmad=false -I ${PROJECT_SOURCE_DIR}
            $<$<BOOL:${ROLLCALL_WERROR}>:--Werror=all-warnings> -Wno-deprecated-gpu-targets
            -o ${image} ${CMAKE_CURRENT_SOURCE_DIR}/kernels.cu
    DEPENDS kernels.cu kernels.h
    COMMAND_EXPAND_LISTS)
  target_sources(train PRIVATE gpu_device.cc ${image})
  set_source_files_properties(gpu_device.cc PROPERTIES
    OBJECT_DEPENDS ${image} COMPILE_DEFINITIONS KERNEL_IMAGE="${image}")
  target_link_libraries(train PRIVATE cuda_headers)
else()
  target_sources(train PRIVATE gpu_device_absent.cc)
endif()

add_executable(rollcall-train main.cc)
target_link_libraries(rollcall-train PRIVATE train)
