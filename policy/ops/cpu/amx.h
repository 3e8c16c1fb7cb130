#pragma once

#include <cstdint>

#include "policy/ops/cpu/matmul.h"

/// matmul.h's functions for bf16 operands, on Intel's Advanced Matrix Extensions. They exist on
/// x86-64 alone.
namespace cohort::policy::cpu::amx {

/// Whether the CPU has AMX, and Linux lets this process use it.
bool is_available();

int64_t packed_size(const Operand& right);
void pack(const Operand& right, uint32_t* packed);
void matmul(const Operand& left, const uint32_t* packed_right, const Product& product);

}  // namespace cohort::policy::cpu::amx
