#pragma once

#include <optional>
#include <string>
#include <string_view>

/// A wrapped checkpoint holds a text model beside a vision tower. cohort names the text model's
/// parameters as if it stood alone, and these translate for the files that it reads and writes.
namespace cohort::policy {

/// Returns cohort's name for a wrapper's tensor, or nothing if that is not the text model's.
std::optional<std::string> unwrapped_name(std::string_view name);

/// Returns the name that a tensor has in a wrapper whose text model is that module.
std::string wrapped_name(std::string_view name, const std::string& module = "language_model");

}  // namespace cohort::policy
