#include "translate/rows.h"

#include <fmt/format.h>

#include <algorithm>

namespace ttrace {
namespace {

Error misfit(const Conversion& conversion, std::string why) {
  return Error(fmt::format("cannot make {} of {}", conversion.name, to_string(conversion)),
               {std::move(why)}, "correct its entry under `weights` in the rules file");
}

/// The rows that a part contributes.
Slice checked_rows(const Conversion& conversion, const Conversion::Part& part,
                   const Shapes& shapes) {
  if (!shapes.contains(part.name)) throw misfit(conversion, "the reference has no " + part.name);
  const Shape& shape = shapes.at(part.name);
  const Conversion::Part& first = conversion.parts.front();
  const RowView view(shape, part.transposed);
  const Slice rows = part.rows.value_or(Slice{0, view.count});
  const auto fail = [&](std::string_view why) {
    return misfit(conversion, fmt::format("{} is {}, and {}", part.name, to_string(shape), why));
  };
  if (shape.size() > 3 && !conversion.is_rename()) throw fail("so can only be renamed");
  if (rows.end > view.count) throw fail("has no such rows");
  if (view.length != RowView(shapes.at(first.name), first.transposed).length)
    throw fail("its rows are not as long as the first part's");
  if (rows.size() % conversion.groups != 0) throw fail("its rows do not divide into the groups");
  if (part.interleave != 0 && rows.size() % part.interleave != 0)
    throw fail("its rows do not divide into heads of that size");
  return rows;
}

}  // namespace

Shapes weight_shapes(const RunGraph& reference) {
  Shapes shapes;
  for (const Tensor* tensor : reference.tensors()) {
    if (tensor->id.role != Role::weight || !tensor->missing().empty()) continue;
    if (const auto whole = assemble(tensor->shards, {}); whole && whole->replica_count() == 1)
      shapes[parameter_name(tensor->id)] = whole->shape;
  }
  return shapes;
}

RowView::RowView(const Shape& shape, bool transposed) {
  if (shape.empty() || element_count(shape) == 0) return;
  const bool has_matrices = shape.size() == 2 || shape.size() == 3;
  per_matrix = shape[has_matrices ? shape.size() - 2 : 0];
  row_stride = length = has_matrices ? shape.back() : element_count(shape) / per_matrix;
  if (has_matrices && transposed) {
    std::swap(per_matrix, length);
    std::swap(row_stride, element_stride);
  }
  count = element_count(shape) / length;
}

std::int64_t interleaved_row(std::int64_t place, std::int64_t interleave) {
  if (interleave == 0) return place;
  const auto half = std::abs(interleave) / 2;
  const auto at = place % (2 * half);
  return place - at + (interleave > 0 ? (at % 2 * half) + (at / 2) : (at % half * 2) + (at / half));
}

std::vector<SourceRow> rows_of(const Conversion& conversion, const Shapes& shapes) {
  std::vector<SourceRow> found;
  for (std::int64_t group = 0; group < conversion.groups; ++group) {
    for (std::size_t part = 0; part < conversion.parts.size(); ++part) {
      const Slice rows = checked_rows(conversion, conversion.parts[part], shapes);
      const auto each = rows.size() / conversion.groups;
      for (auto place = group * each; place < (group + 1) * each; ++place)
        found.push_back(
            {part, rows.begin + interleaved_row(place, conversion.parts[part].interleave)});
    }
  }
  if (conversion.stack > 0 && std::ssize(found) % conversion.stack != 0)
    throw misfit(conversion, fmt::format("its {} rows do not fill the stack", found.size()));
  return found;
}

Shape shape_of(const Conversion& conversion, const Shapes& shapes) {
  const auto count = std::ssize(rows_of(conversion, shapes));
  const Conversion::Part& first = conversion.parts.front();
  const Shape& source = shapes.at(first.name);
  if (conversion.is_rename()) return source;
  Shape shape = {count / std::max<std::int64_t>(conversion.stack, 1)};
  if (source.size() > 1) shape.push_back(RowView(source, first.transposed).length);
  if (conversion.transposed) std::ranges::reverse(shape);
  if (conversion.stack > 0) shape.insert(shape.begin(), conversion.stack);
  return shape;
}

std::vector<Conversion> conversions_by_rule(const Rules& rules, const Shapes& shapes) {
  std::vector<std::string> names;
  for (const auto& [name, shape] : shapes) names.push_back(name);
  auto conversions = rules.conversions(names);
  std::map<std::string, std::map<bool, std::set<std::int64_t>>> used;  // Rows, and columns.
  for (Conversion& conversion : conversions) {
    for (const auto& [index, row] : rows_of(conversion, shapes)) {
      const Conversion::Part& part = conversion.parts[index];
      if (!used[part.name][part.transposed].insert(row).second || used[part.name].size() > 1)
        throw misfit(conversion, fmt::format("some of {} is used twice", part.name));
    }
    conversion.name = rules.rename(conversion.name);
  }
  return conversions;
}

Dense convert(const Conversion& conversion, const Shapes& shapes,
              const std::function<Dense(const std::string&)>& read) {
  if (conversion.is_rename()) return read(conversion.parts.front().name);
  Dense made = Dense::filled(shape_of(conversion, shapes), 0);
  // A stack of vectors is a matrix, whose rows are not what was joined.
  const bool of_vectors = shapes.at(conversion.parts.front().name).size() < 2;
  const RowView to(of_vectors ? Shape{std::ssize(made.values)} : made.shape, conversion.transposed);
  std::map<std::string, Dense> sources;
  std::int64_t place = 0;
  for (const auto& [index, row] : rows_of(conversion, shapes)) {
    const Conversion::Part& part = conversion.parts[index];
    if (!sources.contains(part.name)) sources[part.name] = read(part.name);
    const Dense& source = sources[part.name];
    const RowView from(source.shape, part.transposed);
    for (std::int64_t i = 0; i < to.length; ++i)
      made.values[to.index(place, i)] = source.values[from.index(row, i)];
    ++place;
  }
  return made;
}

}  // namespace ttrace
