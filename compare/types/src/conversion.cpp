#include "ttrace/conversion.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace ttrace {

std::string to_string(const Conversion& conversion) {
  constexpr std::size_t kMaxShown = 8;
  std::vector<std::string> items;
  for (const auto& [name, transposed, rows, interleave] : conversion.parts) {
    if (items.size() == kMaxShown) {
      items.push_back(fmt::format("and {} more", conversion.parts.size() - kMaxShown));
      break;
    }
    std::string text = name + (transposed ? ".T" : "");
    if (rows) text += fmt::format("[{}:{}]", rows->begin, rows->end);
    if (interleave != 0)
      text = fmt::format("{}interleave({}, {})", interleave < 0 ? "de" : "", text,
                         std::abs(interleave));
    items.push_back(std::move(text));
  }
  if (conversion.groups > 1) items.push_back(fmt::format("groups={}", conversion.groups));
  if (conversion.stack > 0) items.push_back(fmt::format("stack={}", conversion.stack));
  return (items.size() == 1 ? items[0] : fmt::format("cat({})", fmt::join(items, ", "))) +
         (conversion.transposed ? ".T" : "");
}

}  // namespace ttrace
