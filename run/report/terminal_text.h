#pragma once

#include <string>
#include <string_view>

/// Formats numbers and users' text for a terminal or a log.
namespace cohort::run {

/// Formats a duration, such as 4:05 or 1:04:05.
std::string clock_time(double seconds);

/// Escapes newlines and other control characters, which a terminal could take for commands.
std::string printable(std::string_view text);

/// Indents each line of a text, and escapes its control characters.
std::string indented(std::string_view text);

/// A printable text, whose middle is left out if it has more than `max_bytes`.
std::string excerpt(std::string_view text, size_t max_bytes);

/// With a capital as its first letter.
std::string capitalized(std::string text);

}  // namespace cohort::run
