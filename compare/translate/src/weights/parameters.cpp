#include <algorithm>

#include "weights/weights.h"

namespace ttrace {
namespace {

/// The id that a tensor of one parameter would have as that of another.
TensorId as_parameter(TensorId id, const std::string& name) {
  const auto dot = name.rfind('.');
  id.path = name.substr(dot + 1) + id.path.substr(weight_of(id).path.size());
  id.module = dot == std::string::npos ? "" : name.substr(0, dot);
  return id;
}

/// Puts tensors in the reference's shapes together, from the rows of the candidate's.
class Unconverter {
 public:
  Unconverter(const Shapes& shapes, std::deque<Tensor>& done) : shapes_(shapes), done_(done) {}

  /// `rank` is where the whole is to lie, as that of the parameter's other tensors does.
  void add(const Conversion& conversion, const Tensor& tensor, int rank) {
    const auto wholes = possible_wholes(tensor);
    const Shape shape = shape_of(conversion, shapes_);
    const auto whole = std::ranges::find(wholes, shape, &Assembly::shape);
    if (whole == wholes.end()) return;
    const auto rows = rows_of(conversion, shapes_);
    const bool of_vectors = shapes_.at(conversion.parts.front().name).size() < 2;
    const RowView from(of_vectors ? Shape{element_count(shape)} : shape, conversion.transposed);
    std::vector<Dense> replicas;
    for (std::size_t replica = 0; replica < whole->replica_count(); ++replica)
      replicas.push_back(Dense::of(*whole, replica));
    std::vector<Target*> targets;
    for (const Conversion::Part& part : conversion.parts)
      targets.push_back(&target(as_parameter(tensor.id, part.name), *whole, rank));
    for (std::int64_t place = 0; place < from.count; ++place) {
      const auto [part, row] = rows[place];
      Target& into = *targets[part];
      const RowView to(into.replicas.front().shape, conversion.parts[part].transposed);
      for (std::size_t replica = 0; replica < into.replicas.size(); ++replica) {
        const Dense& source = replicas[std::min(replica, replicas.size() - 1)];
        for (std::int64_t i = 0; i < to.length; ++i)
          into.replicas[replica].values[to.index(row, i)] = source.values[from.index(place, i)];
      }
      into.filled += to.length;
    }
    std::erase_if(open_, [&](const auto& entry) { return finish(entry.first, entry.second); });
  }

 private:
  struct Target {
    std::vector<Dense> replicas;
    std::vector<Shard> holders;
    std::int64_t filled = 0;
  };

  Target& target(const TensorId& id, const Assembly& whole, int rank) {
    Target& found = open_[id];
    while (found.replicas.size() < whole.replica_count()) {
      const auto replica = found.replicas.size();
      const auto& tile = *std::ranges::max_element(
          whole.tiles, {}, [](const Tile& some) { return some.replicas.size(); });
      Shard& holder = found.holders.emplace_back(tile.replica(replica).holders.front());
      if (whole.replica_count() == 1) holder.rank = rank;
      found.replicas.push_back(replica > 0 ? found.replicas.front()
                                           : Dense::filled(shapes_.at(parameter_name(id)), 0));
    }
    return found;
  }

  bool finish(const TensorId& id, const Target& target) {
    if (target.filled != std::ssize(target.replicas.front().values)) return false;
    Tensor& tensor = done_.emplace_back(Tensor{id});
    for (std::size_t replica = 0; replica < target.replicas.size(); ++replica)
      tensor.shards.push_back(target.replicas[replica].as_shard(target.holders[replica]));
    std::ranges::stable_sort(tensor.shards, {}, &Shard::rank);
    return true;
  }

  const Shapes& shapes_;
  std::deque<Tensor>& done_;
  std::map<TensorId, Target> open_;
};

}  // namespace

std::deque<Tensor> translate_parameters(const Weights& weights, const Shapes& shapes,
                                        const std::vector<Conversion>& conversions) {
  std::map<std::string, const Conversion*> by_name;
  std::map<std::string, std::string> owners;  // The reference's module for each of the candidate's.
  for (const Conversion& conversion : conversions) {
    by_name[conversion.name] = &conversion;
    if (conversion.is_rename())
      owners[as_parameter({}, conversion.name).module] =
          as_parameter({}, conversion.parts.front().name).module;
  }
  const Taken taken(conversions);
  // The parts of one weight of the reference come together, so that few are open at a time.
  std::multimap<TensorId, const Tensor*> converted;
  std::deque<Tensor> done;
  for (const Tensor& tensor : weights.candidate.all_tensors()) {
    if (tensor.call >= 0 || tensor.shards.empty()) continue;
    const std::string name = parameter_name(tensor.id);
    const auto found = by_name.find(name);
    if (found == by_name.end()) {
      TensorId& id = done.emplace_back(tensor).id;
      // A weight that is left over must not pass for the reference's of the same name.
      if (taken.ours.contains(name)) id.module = join_name("<candidate>", id.module);
      // A buffer goes with its module's weights.
      if (weights.candidate.find(id, Role::buffer) != nullptr && owners.contains(id.module))
        id.module = owners.at(id.module);
      continue;
    }
    const TensorId id = as_parameter(tensor.id, found->second->parts.front().name);
    if (found->second->is_rename()) {
      done.emplace_back(tensor).id = id;
    } else if (is_readable(tensor)) {
      converted.emplace(id, &tensor);
    }
  }
  Unconverter unconverter(shapes, done);
  for (const auto& [id, tensor] : converted) {
    const Tensor* weight = weights.candidate.find(tensor->id, Role::weight);
    unconverter.add(*by_name.at(parameter_name(tensor->id)), *tensor,
                    (weight != nullptr ? weight : tensor)->shards.front().rank);
  }
  return done;
}

}  // namespace ttrace
