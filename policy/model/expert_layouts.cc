#include "policy/model/expert_layouts.h"

#include <fmt/format.h>
#include <array>

namespace cohort::policy {

std::vector<StoredPart> in_original_layout(const Parameter& parameter) {
  const std::string& name = parameter.name;
  const std::vector<int64_t>& shape = parameter.shape;
  if (shape.size() == 3 && parameter.role.use == Use::kFactorA)
    return {{name, {shape[0] * shape[1], shape[2]}}};
  if (shape.size() == 3 && parameter.role.use == Use::kFactorB)
    return {{name, {shape[0], shape[1] * shape[2]}}};
  // Granite's are stacked too, under other names.
  constexpr std::array<std::array<std::string_view, 2>, 3> kRenamed = {
      {{"_moe.experts.gate_up_proj", "_moe.input_linear.weight"},
       {"_moe.experts.down_proj", "_moe.output_linear.weight"},
       {"_moe.router.weight", "_moe.router.layer.weight"}}};
  for (const auto& [ours, theirs] : kRenamed) {
    if (name.ends_with(ours))
      return {{name.substr(0, name.size() - ours.size()).append(theirs), shape}};
  }

  // Qwen has a tensor for each expert and projection.
  std::vector<std::string_view> projections;
  if (name.ends_with(".experts.gate_up_proj")) projections = {"gate_proj", "up_proj"};
  if (name.ends_with(".experts.down_proj")) projections = {"down_proj"};
  if (projections.empty()) return {{name, shape}};
  std::vector<StoredPart> parts;
  for (int64_t expert = 0; expert < shape[0]; ++expert) {
    for (const std::string_view projection : projections) {
      parts.push_back({fmt::format("{}.{}.{}.weight", module_of(name), expert, projection),
                       {shape[1] / std::ssize(projections), shape[2]}});
    }
  }
  return parts;
}

}  // namespace cohort::policy
