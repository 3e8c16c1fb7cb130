add_library(cohort_policy STATIC
  checksum.cc
  decoder.cc
  rounding.cc
  upload.cc
  model/families/family.cc
  model/families/gemma3.cc
  model/families/granite.cc
  model/families/llama.cc
  model/families/mistral.cc
  model/families/olmo.cc
  model/families/phi3.cc
  model/families/qwen.cc
  model/families/smollm3.cc
  model/lora.cc
  model/model_config.cc
  model/model_files.cc
  model/rope.cc
  model/safetensors.cc
  model/weights.cc
  model/wrapper.cc
  ops/autograd.cc
  ops/fp8.cc
  ops/host_sampling.cc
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
target_link_libraries(cohort_policy PUBLIC cohort_base libtorch PRIVATE hwy::hwy)
# Highway includes most of these again for every instruction set.
set_source_files_properties(ops/cpu/adamw.cc ops/cpu/attention.cc ops/cpu/instruction_sets.cc
  ops/cpu/matmul.cc ops/cpu/rowwise.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
