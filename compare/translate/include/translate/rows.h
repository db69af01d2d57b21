#pragma once

#include "translate/dense.h"
#include "ttrace/conversion.h"

/// A `Conversion`, row by row.
namespace ttrace {

/// The whole shapes of the reference's weights, by name.
using Shapes = std::map<std::string, Shape>;

/// Leaves out those whose ranks do not declare how they make up a whole.
[[nodiscard]] Shapes weight_shapes(const RunGraph& reference);

/// Where the rows of a weight lie among its elements, or its columns.
struct RowView {
  RowView(const Shape& shape, bool transposed);

  [[nodiscard]] std::size_t index(std::int64_t row, std::int64_t element) const {
    return static_cast<std::size_t>((row / per_matrix * per_matrix * length) +
                                    (row % per_matrix * row_stride) + (element * element_stride));
  }

  std::int64_t count = 1;
  std::int64_t length = 1;
  std::int64_t per_matrix = 1;
  std::int64_t row_stride = 1;
  std::int64_t element_stride = 1;
};

/// One row of a part of a conversion.
struct SourceRow {
  std::size_t part = 0;
  std::int64_t row = 0;
};

/// Which row of a head comes at this place, under `Conversion::Part::interleave`.
[[nodiscard]] std::int64_t interleaved_row(std::int64_t place, std::int64_t interleave);

/// Where each row of the candidate's weight comes from. Throws `Error` if the shapes rule it out.
[[nodiscard]] std::vector<SourceRow> rows_of(const Conversion& conversion, const Shapes& shapes);
/// The shape of that weight.
[[nodiscard]] Shape shape_of(const Conversion& conversion, const Shapes& shapes);

/// The conversions that the rules give. Throws `Error` if they use any element twice.
[[nodiscard]] std::vector<Conversion> conversions_by_rule(const Rules& rules, const Shapes& shapes);

/// Makes the candidate's weight.
[[nodiscard]] Dense convert(const Conversion& conversion, const Shapes& shapes,
                            const std::function<Dense(const std::string&)>& read);

}  // namespace ttrace
