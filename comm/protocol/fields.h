#pragma once

#include <string_view>
#include <tuple>

/// Lists a struct's fields for comm/codec.h, which sends them as a msgpack map from these names.
#define COHORT_FIELDS(...)                                  \
  static constexpr std::string_view kFields = #__VA_ARGS__; \
  auto fields() { return std::tie(__VA_ARGS__); }           \
  [[nodiscard]] auto fields() const { return std::tie(__VA_ARGS__); }

/// Lists the name and the fields of a struct that is a whole message, and so a case of Message.
#define COHORT_MESSAGE(Name, ...)                  \
  static constexpr std::string_view kName = #Name; \
  COHORT_FIELDS(__VA_ARGS__)
