#include "comm/codec.h"

#include <fmt/format.h>
#include <algorithm>
#include <msgpack.hpp>

namespace cohort::comm {
namespace {

template <typename T>
concept Record = requires { T::kFields; };

template <typename T>
concept RecordList = Record<typename T::value_type> && std::ranges::range<T>;

template <typename T>
concept OptionalRecord = Record<typename T::value_type> && !std::ranges::range<T>;

/// Calls body(name, value) for each field.
template <typename T, typename Body>
void for_each_field(T& record, const Body& body) {
  std::string_view names = T::kFields;
  [[maybe_unused]] const auto next_name = [&] {
    const std::string_view name = names.substr(0, names.find(','));
    names.remove_prefix(std::min(names.size(), name.size() + 2));
    return name;
  };
  std::apply([&](auto&... values) { (body(next_name(), values), ...); }, record.fields());
}

template <typename T>
void write(msgpack::packer<msgpack::sbuffer>& packer, const T& value) {
  if constexpr (Record<T>) {
    packer.pack_map(std::tuple_size_v<decltype(value.fields())>);
    for_each_field(
        value, [&](std::string_view name, const auto& field) { write(packer.pack(name), field); });
  } else if constexpr (RecordList<T>) {
    packer.pack_array(value.size());
    for (const auto& item : value) write(packer, item);
  } else if constexpr (OptionalRecord<T>) {
    if (value) {
      write(packer, *value);
    } else {
      packer.pack_nil();
    }
  } else {
    packer.pack(value);
  }
}

template <typename T>
void read(const msgpack::object& object, T& value) {
  if constexpr (Record<T>) {
    const auto fields = object.as<std::map<std::string_view, msgpack::object>>();
    if (fields.size() != std::tuple_size_v<decltype(value.fields())>) throw msgpack::type_error();
    for_each_field(value,
                   [&](std::string_view name, auto& field) { read(fields.at(name), field); });
  } else if constexpr (RecordList<T>) {
    for (const auto& item : object.as<std::vector<msgpack::object>>()) {
      read(item, value.emplace_back());
    }
  } else if constexpr (OptionalRecord<T>) {
    if (!object.is_nil()) read(object, value.emplace());
  } else {
    object.convert(value);
  }
}

template <size_t kIndex = 0>
Message read_message(std::string_view name, const msgpack::object& body) {
  if constexpr (kIndex == std::variant_size_v<Message>) {
    throw std::runtime_error("unknown name");
  } else {
    std::variant_alternative_t<kIndex, Message> message;
    if (name != message.kName) return read_message<kIndex + 1>(name, body);
    read(body, message);
    return message;
  }
}

}  // namespace

std::string encode(const Message& message) {
  msgpack::sbuffer buffer;
  msgpack::packer packer(buffer);
  packer.pack_array(2).pack(name_of(message));
  std::visit([&](const auto& body) { write(packer, body); }, message);
  if (buffer.size() > kMaxMessageBytes) {
    throw std::runtime_error(
        fmt::format("A {} message is over the limit of 2 GiB. Lower rollout.prompts_per_step.",
                    name_of(message)));
  }
  return {buffer.data(), buffer.size()};
}

Message decode(std::string_view bytes) {
  // Nothing can hold more items than there are bytes, whatever its header claims.
  const size_t size = bytes.size();
  const msgpack::unpack_limit limits(size, /*map=*/64, size, size, /*ext=*/0, /*depth=*/16);
  try {
    size_t used = 0;
    const auto handle = msgpack::unpack(bytes.data(), bytes.size(), used, nullptr, nullptr, limits);
    const auto parts = handle->as<std::vector<msgpack::object>>();
    if (used != size || parts.size() != 2) throw msgpack::type_error();
    return read_message(parts[0].as<std::string_view>(), parts[1]);
  } catch (const std::exception& error) {
    throw std::runtime_error(fmt::format("A malformed message arrived ({}).", error.what()));
  }
}

}  // namespace cohort::comm
