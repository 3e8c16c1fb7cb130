#include "run/report/terminal_text.h"

#include <fmt/format.h>
#include <cmath>
#include <ranges>

namespace cohort::run {

std::string clock_time(double seconds) {
  const int64_t whole = std::llround(seconds);
  if (whole < 3600) return fmt::format("{}:{:02}", whole / 60, whole % 60);
  return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

std::string printable(std::string_view text) {
  std::string line;
  for (size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    if (byte == 0xC2 && i + 1 < text.size() && (text[i + 1] & 0xE0) == 0x80) {  // U+0080 to U+009F
      line += fmt::format("\\x{:02x}", static_cast<unsigned char>(text[++i]));
    } else if (byte < 0x20 || byte == 0x7F) {
      line += byte == '\n' ? "\\n" : fmt::format("\\x{:02x}", byte);
    } else {
      line += text[i];
    }
  }
  return line;
}

std::string indented(std::string_view text) {
  std::string lines;
  for (const auto line : std::views::split(text, '\n'))
    lines += "  " + printable({line.begin(), line.end()}) + '\n';
  return lines;
}

std::string excerpt(std::string_view text, size_t max_bytes) {
  if (text.size() <= max_bytes) return printable(text);
  const auto start_of_character = [&](size_t place) {  // in UTF-8
    while (place > 0 && (text[place] & 0xC0) == 0x80) --place;
    return place;
  };
  return printable(text.substr(0, start_of_character(max_bytes / 2))) + " ... " +
         printable(text.substr(start_of_character(text.size() - (max_bytes / 2))));
}

std::string capitalized(std::string text) {
  text.at(0) = static_cast<char>(std::toupper(text.at(0)));
  return text;
}

}  // namespace cohort::run
