// Layers repeat, so a mapping that is special to one of them would excuse a wrong conversion.
#include <algorithm>

#include "translate/translator.h"
#include "weights/weights.h"

namespace ttrace {
namespace {

/// A name with a star for its first number, and that number. -1 if it has none.
std::pair<std::string, long> split_layer(const std::string& name) {
  for (std::size_t begin = 0, end = 0; begin < name.size(); begin = end + 1) {
    end = std::min(name.find('.', begin), name.size());
    if (end > begin && end - begin < 10 && name.find_first_not_of("0123456789", begin) >= end)
      return {name.substr(0, begin) + "*" + name.substr(end), std::stol(name.substr(begin))};
  }
  return {name, -1};
}

std::string in_layer(std::string pattern, long layer) {
  const auto star = pattern.find('*');
  return star == std::string::npos ? pattern : pattern.replace(star, 1, std::to_string(layer));
}

/// With stars for the layers, unless some name has none.
std::optional<Conversion> for_any_layer(Conversion conversion) {
  conversion.name = split_layer(conversion.name).first;
  for (Conversion::Part& part : conversion.parts) {
    const auto [pattern, layer] = split_layer(part.name);
    if (layer < 0) return std::nullopt;
    part.name = pattern;
  }
  return conversion;
}

/// For each pattern and shape, the layers that have such a weight.
using Kinds = std::map<std::pair<std::string, Shape>, std::set<long>>;

Kinds kinds_of(const std::vector<const Tensor*>& weights) {
  Kinds kinds;
  for (const Tensor* weight : weights) {
    const auto [pattern, layer] = split_layer(parameter_name(weight->id));
    if (layer >= 0 && is_matrix(weight)) kinds[{pattern, weight->shard_shape()}].insert(layer);
  }
  return kinds;
}

/// What a member's conversion would be in each of the candidate's layers. Empty if the reference
/// does not have as many.
std::vector<Conversion> in_all_layers(const Weights& weights, const Kinds& ours,
                                      const Conversion& member, const std::set<long>& layers) {
  const auto pattern = for_any_layer(member);
  if (!pattern) return {};
  std::vector<Conversion> all;
  for (const long layer : layers) all.emplace_back(*pattern).name = in_layer(pattern->name, layer);
  for (std::size_t part = 0; part < member.parts.size(); ++part) {
    const Tensor* source = Weights::find(weights.ours, member.parts[part].name);
    const std::string& name = pattern->parts[part].name;
    const auto kind = source != nullptr ? ours.find({name, source->shard_shape()}) : ours.end();
    if (kind == ours.end() || kind->second.size() != layers.size()) return {};
    auto each = all.begin();
    for (const long layer : kind->second) (each++)->parts[part].name = in_layer(name, layer);
  }
  return all;
}

}  // namespace

Translation agree_across_layers(const Weights& weights, std::vector<Conversion> conversions,
                                std::size_t fixed,
                                const std::function<std::string()>& first_wrong) {
  std::map<std::string, Conversion> found;
  for (const Conversion& conversion : std::span(conversions).subspan(fixed))
    found[conversion.name] = conversion;
  conversions.resize(fixed);
  const Taken by_rule(conversions);
  const Kinds ours = kinds_of(weights.ours);
  Translation translation;
  for (const auto& [kind, layers] : kinds_of(weights.theirs)) {
    std::map<Conversion, std::vector<const Conversion*>> votes;
    bool has_rule = false;
    for (const long layer : layers) {
      const auto member = found.find(in_layer(kind.first, layer));
      has_rule = has_rule || by_rule.theirs.contains(in_layer(kind.first, layer));
      if (const auto pattern = member != found.end() ? for_any_layer(member->second) : std::nullopt)
        votes[*pattern].push_back(&member->second);
    }
    if (has_rule || votes.empty()) continue;
    // Of two equally common ways, the one in the earlier layer wins, unless that layer goes wrong.
    const auto standing = [&](const auto& vote) {
      const long layer = split_layer(vote.second.front()->parts.front().name).second;
      const bool is_wrong = votes.size() > 1 && split_layer(first_wrong()).second == layer;
      return std::tuple(vote.second.size(), !is_wrong, -layer);
    };
    const Conversion winner = *std::ranges::max_element(votes, {}, standing)->second.front();
    for (Conversion& expected : in_all_layers(weights, ours, winner, layers)) {
      const auto own = found.extract(expected.name);
      if (own && own.mapped() != expected) translation.deviations[expected.name] = own.mapped();
      conversions.push_back(std::move(expected));
    }
  }
  // A weight that now has its place is not to be used a second time.
  const Taken placed(conversions);
  for (auto& [name, conversion] : found) {
    if (std::ranges::none_of(conversion.parts, [&](const Conversion::Part& part) {
          return !part.rows && placed.ours.contains(part.name);
        }))
      conversions.push_back(std::move(conversion));
  }
  translation.conversions = std::move(conversions);
  return translation;
}

std::vector<Conversion> with_stars(std::vector<Conversion> conversions) {
  const auto own_pattern = [](const Conversion& conversion) {
    const long layer = split_layer(conversion.name).second;
    const bool aligned = std::ranges::all_of(conversion.parts, [&](const Conversion::Part& part) {
      return split_layer(part.name).second == layer;
    });
    return aligned ? for_any_layer(conversion) : std::nullopt;
  };
  // Once for the layers, and once for their experts.
  for (int pass = 0; pass < 2; ++pass) {
    // A pattern must select just the weights that it stands for, on either side.
    std::map<std::string, std::set<std::optional<Conversion>>> ways;
    std::map<std::string, std::set<std::string>> our_names;
    std::map<std::string, std::size_t> members;
    for (const Conversion& conversion : conversions) {
      ways[split_layer(conversion.name).first].insert(own_pattern(conversion));
      ++members[split_layer(conversion.name).first];
      for (const auto& part : conversion.parts)
        our_names[split_layer(part.name).first].insert(part.name);
    }
    std::vector<Conversion> fewer;
    std::set<std::string> listed;
    for (const Conversion& conversion : conversions) {
      const auto pattern = own_pattern(conversion);
      if (!pattern || ways[pattern->name].size() > 1 ||
          our_names[pattern->parts.front().name].size() != members[pattern->name]) {
        fewer.push_back(conversion);
      } else if (listed.insert(pattern->name).second) {
        fewer.push_back(*pattern);
      }
    }
    conversions = std::move(fewer);
  }
  return conversions;
}

}  // namespace ttrace
