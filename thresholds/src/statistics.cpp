#include "ttrace/statistics.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

namespace ttrace {
namespace {

/// Nothing over nothing is no difference. Something over nothing is infinite.
double ratio(double part, double whole) { return part == 0 ? 0 : part / whole; }

}  // namespace

Statistics summarize(std::span<const Sums> rows, std::int64_t count, double floor) {
  Sums total;
  for (const Sums& row : rows) total += row;
  const double rr = std::max(total.rr, floor * floor);
  const double cc = std::max(total.rr + (2 * total.dr) + total.dd, 0.0);
  const double slope = ratio(total.dr, total.rr);
  const double across = std::max(total.dd - (slope * total.dr), 0.0);

  Statistics s{.error = std::sqrt(ratio(total.dd, rr)),
               .gain = ratio(total.dr, rr),
               .residual = std::sqrt(ratio(across, rr)),
               .angle = cc == 0 && total.rr > 0 ? 1 : std::min(std::sqrt(ratio(across, cc)), 1.0),
               .reference_norm = std::sqrt(total.rr),
               .candidate_norm = std::sqrt(cc),
               .difference_norm = std::sqrt(total.dd),
               .count = count,
               .non_finite = total.non_finite,
               .rows = std::ssize(rows)};

  // Rows that are zero, as most of an embedding's gradient is, say nothing about a typical one.
  const auto used = std::ranges::count_if(rows, [](const Sums& row) { return row.rr > 0; });
  const double typical = rr / static_cast<double>(std::max<std::int64_t>(used, 1));
  const auto row_error = [&](const Sums& row) { return ratio(row.dd, std::max(row.rr, typical)); };
  double spread = 0;
  double concentration = 0;
  double worst = 0;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    spread += std::pow(ratio(rows[i].dr - (slope * rows[i].rr), rr), 2);
    concentration += std::pow(ratio(rows[i].rr, total.rr), 2);
    s.differing_rows += rows[i].dd > 0 ? 1 : 0;
    s.clean_rows += 256 * rows[i].dd < s.error * s.error * rows[i].rr ? 1 : 0;
    if (row_error(rows[i]) > worst) {
      worst = row_error(rows[i]);
      s.worst_row = static_cast<std::int64_t>(i);
    }
  }
  s.row = std::sqrt(worst);
  s.gain_spread = std::sqrt(spread);
  s.effective_rows = concentration > 0 ? 1 / concentration : 1;
  double elsewhere = 0;
  for (const Sums& row : rows) {
    const bool bad = row.dd > 0 && row_error(row) >= worst / 16;
    s.bad_rows += bad ? 1 : 0;
    elsewhere += bad ? 0 : row.dd;
  }
  s.other_rows_error = std::sqrt(ratio(elsewhere, rr));
  return s;
}

Statistics summarize_sketches(std::span<const Sums> rows, std::span<const double> squares,
                              int width, std::int64_t count, double floor) {
  const Statistics own = summarize(rows, count, 0);
  const double total = std::reduce(squares.begin(), squares.end());
  // A sketch that comes out longer than its tensor carries errors that are longer by as much.
  const double longer = std::max(ratio(own.reference_norm * own.reference_norm, total), 1.0);
  std::vector<Sums> true_rows(rows.begin(), rows.end());
  for (std::size_t i = 0; i < rows.size(); ++i) {
    true_rows[i].dr = 0;
    if (total > 0) true_rows[i].rr = longer * squares[i];
  }
  Statistics s = summarize(true_rows, count, floor);
  s.sketch_width = width;
  s.angle = own.angle;
  s.candidate_norm = own.candidate_norm;
  if (own.reference_norm == 0) return s;
  const double above_floor = s.reference_norm / std::max(s.reference_norm, floor);
  s.sketch_loss = s.reference_norm / own.reference_norm;
  s.gain = own.gain * above_floor * above_floor;
  s.gain_spread = own.gain_spread * above_floor * above_floor;
  s.residual = own.residual * above_floor / s.sketch_loss;
  s.candidate_norm *= s.sketch_loss;
  return s;
}

}  // namespace ttrace
