#include "ttrace/kernel_error.h"

#include "ttrace/error.h"

namespace ttrace {
namespace {

Statistics distance_from_exact(const KernelResults& values, std::span<const double> other) {
  std::vector<Sums> rows;
  const auto length = static_cast<std::size_t>(values.row_length);
  for (std::size_t at = 0; at < other.size(); at += length)
    rows.push_back(difference(values.exact.subspan(at, length), other.subspan(at, length)));
  // Where the terms cancel, the reference's own result is all that shows how large round-off is.
  const double floor = std::sqrt(difference(values.reference, values.reference).rr) / 2;
  return summarize(rows, std::ssize(other), floor);
}

}  // namespace

KernelError judge_kernel(const KernelResults& values, std::int64_t results) {
  const auto count = std::ssize(values.exact);
  if (std::ssize(values.reference) != count || std::ssize(values.candidate) != count ||
      values.row_length < 1 || count % values.row_length != 0)
    throw Error("the results to compare differ in size", {}, "compare results of one shape");
  KernelError error{distance_from_exact(values, values.reference),
                    distance_from_exact(values, values.candidate)};
  // A kernel may round a few times more than the reference, and add its terms in any order.
  const Noise least = calibrated_noise({}, {values.dtype, 1, values.reduction}, count);
  const Statistics& own = error.reference;
  error.tolerance =
      Margins(kDefaultFalseAlarmRate, results)
          .tolerance(larger(least, {own.error, std::abs(own.gain), own.row}), error.candidate);
  return error;
}

}  // namespace ttrace
