// Norms start as ones and biases as zeros, so only their place among the matrices identifies them.
#include <algorithm>
#include <cmath>

#include "ttrace/difference.h"
#include "weights/weights.h"

namespace ttrace {
namespace {

/// A weight that has no partner yet.
struct Loose {
  const Tensor* weight;
  std::set<std::string> anchors;  ///< The reference's names for its module's or the next matrix.
  bool beside_matrix = false;
  std::vector<Assembly> wholes = possible_wholes(*weight);
};

template <typename NamesOf>
std::vector<Loose> loose_weights(const std::vector<const Tensor*>& all,
                                 const std::set<std::string>& taken, NamesOf names_of) {
  std::vector<Loose> loose;
  for (auto at = all.begin(); at != all.end(); ++at) {
    if (taken.contains(parameter_name((*at)->id))) continue;
    const auto is_anchor = [&](const Tensor* other) {
      return is_matrix(other) && taken.contains(parameter_name(other->id));
    };
    const auto own = std::ranges::find_if(all, [&](const Tensor* other) {
      return other->id.module == (*at)->id.module && is_anchor(other);
    });
    const auto anchor = own != all.end() ? own : std::find_if(at, all.end(), is_anchor);
    loose.push_back({*at, anchor != all.end() ? names_of(*anchor) : std::set<std::string>{""},
                     own != all.end()});
  }
  return loose;
}

/// The bias of a matrix's module. A module with a fused norm has two, and the norm's has a prefix.
const Tensor* bias_beside(const RunGraph& run, const std::vector<const Tensor*>& all,
                          const Tensor* matrix) {
  const auto role_of = [&](const Tensor* vector) {
    return run.info().role_of(NameOf::weight, vector->id.path);
  };
  const Tensor* found = nullptr;
  for (const Tensor* other : all) {
    if (matrix == nullptr || other->id.module != matrix->id.module || is_matrix(other) ||
        role_of(other) == NameRole::weight)
      continue;
    const auto gap = [&](const Tensor* bias) {
      return std::pair(role_of(bias) != NameRole::bias,
                       std::abs(std::ssize(bias->id.path) - std::ssize(matrix->id.path)));
    };
    if (found == nullptr || gap(other) < gap(found)) found = other;
  }
  return found;
}

/// A bias is fused, split and reordered as the rows of its matrix are.
std::optional<Conversion> follow_matrix(const Weights& weights, Conversion conversion) {
  const Tensor* bias = bias_beside(weights.candidate, weights.theirs,
                                   Weights::find(weights.theirs, conversion.name));
  const auto& first = conversion.parts.front();
  const bool reorders_inputs =
      conversion.transposed && first.transposed && !first.rows && conversion.parts.size() == 1;
  if (bias == nullptr || conversion.stack > 0 || reorders_inputs) return std::nullopt;
  for (Conversion::Part& part : conversion.parts) {
    const Tensor* ours =
        bias_beside(weights.reference, weights.ours, Weights::find(weights.ours, part.name));
    if (ours == nullptr || weights.shapes.at(parameter_name(ours->id)) !=
                               Shape{RowView(weights.shapes.at(part.name), part.transposed).count})
      return std::nullopt;
    part.name = parameter_name(ours->id);
    part.transposed = false;
  }
  conversion.name = parameter_name(bias->id);
  conversion.transposed = false;
  return conversion;
}

const Assembly* whole_like(const Loose& theirs, const Shape& shape) {
  const auto found = std::ranges::find(theirs.wholes, shape, &Assembly::shape);
  return found == theirs.wholes.end() ? nullptr : &*found;
}

bool have_equal_values(const Loose& ours, const Loose& theirs) {
  const Assembly* whole = whole_like(theirs, ours.wholes.front().shape);
  if (whole == nullptr || is_matrix(ours.weight)) return false;
  const Sums sums = difference(Dense::of(ours.wholes.front()).values, Dense::of(*whole).values);
  return sums.dd <= std::pow(epsilon(DType::bf16), 2) * sums.rr;
}

bool share_anchor(const Loose& ours, const Loose& theirs) {
  return ours.beside_matrix == theirs.beside_matrix &&
         theirs.anchors.contains(*ours.anchors.begin());
}

}  // namespace

void pair_the_rest(const Weights& weights, std::vector<Conversion>& conversions) {
  std::map<std::string, std::set<std::string>> sources;
  const Taken before(conversions);
  for (const Conversion& matrix : std::vector(conversions)) {
    for (const auto& part : matrix.parts) sources[matrix.name].insert(part.name);
    auto bias = weights.shapes.at(matrix.parts.front().name).size() > 1
                    ? follow_matrix(weights, matrix)
                    : std::nullopt;
    if (bias && !before.theirs.contains(bias->name) && !before.ours.contains(bias->parts[0].name) &&
        std::ranges::count(conversions, bias->name, &Conversion::name) == 0)
      conversions.push_back(std::move(*bias));
  }
  const Taken taken(conversions);
  auto ours = loose_weights(weights.ours, taken.ours, [](const Tensor* matrix) {
    return std::set{parameter_name(matrix->id)};
  });
  auto theirs = loose_weights(weights.theirs, taken.theirs, [&](const Tensor* matrix) {
    return sources[parameter_name(matrix->id)];
  });
  // The place goes before the values, or two norms that were exchanged would pair crosswise.
  using Test = bool (*)(const Loose&, const Loose&);
  for (const Test test : std::initializer_list<Test>{
           [](const Loose& a, const Loose& b) {
             return is_matrix(a.weight) && a.weight->id == b.weight->id;
           },
           [](const Loose& a, const Loose& b) {
             return share_anchor(a, b) && have_equal_values(a, b);
           },
           share_anchor, have_equal_values, [](const Loose&, const Loose&) { return true; }}) {
    std::erase_if(ours, [&](const Loose& our) {
      const Shape& shape = our.wholes.front().shape;
      const Shape reversed(shape.rbegin(), shape.rend());
      const auto their = std::ranges::find_if(theirs, [&](const Loose& other) {
        return (whole_like(other, shape) != nullptr ||
                (shape.size() == 2 && whole_like(other, reversed) != nullptr)) &&
               test(our, other);
      });
      if (their == theirs.end()) return false;
      conversions.push_back(
          {parameter_name(their->weight->id),
           {{parameter_name(our.weight->id), whole_like(*their, shape) == nullptr}}});
      theirs.erase(their);
      return true;
    });
  }
}

}  // namespace ttrace
