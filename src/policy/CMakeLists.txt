add_library(cohort_policy STATIC
  checksum.cc
  decoder.cc
  json_file.cc
  lora.cc
  model_config.cc
  model_files.cc
  rope.cc
  rounding.cc
  safetensors.cc
  upload.cc
  weights.cc
  ops/autograd.cc
  ops/fp8.cc
  ops/ops.cc
  ops/reference.cc
  ops/cpu/adamw.cc
  ops/cpu/attention.cc
  ops/cpu/cpu_ops.cc
  ops/cpu/instruction_sets.cc
  ops/cpu/matmul.cc
  ops/cpu/parallel.cc
  ops/cpu/rowwise.cc
  ops/gpu/attention.cc
  ops/gpu/flash.cc
  ops/gpu/gpu_ops.cc)
target_link_libraries(cohort_policy PUBLIC libtorch nlohmann_json::nlohmann_json PRIVATE hwy::hwy)
target_include_directories(cohort_policy SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
# Highway includes most of these again for every instruction set.
set_source_files_properties(ops/cpu/adamw.cc ops/cpu/attention.cc ops/cpu/instruction_sets.cc
  ops/cpu/matmul.cc ops/cpu/rowwise.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
