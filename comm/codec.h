#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "comm/protocol/message.h"

namespace cohort::comm {

constexpr int64_t kMaxMessageBytes = int64_t{2} << 30;

/// Returns msgpack: [name, {field: value, ...}].
std::string encode(const Message& message);

/// Throws std::runtime_error unless the bytes are one message with exactly its fields and types.
Message decode(std::string_view bytes);

}  // namespace cohort::comm
