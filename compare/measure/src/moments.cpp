#include "measure/moments.h"

#include <algorithm>
#include <cmath>

#include "graph/row_sketches.h"

namespace ttrace {
namespace {

constexpr std::int64_t kMaxRead = 1 << 22;

MeanAndVariance moments_from_sketches(std::span<const Assembly> wholes, CommonSketch form,
                                      double scale) {
  RowSketches sketches(wholes, form);
  double count = 0;
  for (std::size_t part = 0; part < wholes.size(); ++part) {
    sketches.add(wholes[part], part);
    count += static_cast<double>(element_count(wholes[part].shape));
  }
  double squares = 0;
  for (std::size_t row = 0; row < sketches.rows(); ++row) squares += sketches.squares(row);
  const double mean = sketches.sum() / count;
  const double variance = (squares / count) - (mean * mean);
  return {std::min<double>(count, kMaxRead), scale * mean,
          variance > kConstantSketch * mean * mean ? scale * scale * variance : 0};
}

}  // namespace

void MeanAndVariance::add(double value) {
  const double before = value - mean;
  mean += before / ++count;
  variance += ((before * (value - mean)) - variance) / count;
}

PairMoments moments_of(const Alignment& alignment, double scale) {
  CommonSketch sketch;
  sketch.add(alignment.reference);
  sketch.add(alignment.candidate);
  if (sketch) {
    return {moments_from_sketches(alignment.reference, sketch, 1),
            moments_from_sketches(alignment.candidate, sketch, scale)};
  }
  PairMoments moments;
  std::vector<double> ours;
  std::vector<double> theirs;
  for (const auto& link : alignment.links) {
    for (const Tile& reference : alignment.reference[link.reference].tiles) {
      for (const Tile& candidate : alignment.candidate[link.candidate].tiles) {
        std::int64_t left = kMaxRead;
        alignment.visit(link, reference, candidate, [&](const ElementRun& run) {
          const auto count = std::min(run.size, left);
          if (count == 0) return;
          left -= count;
          ours.resize(static_cast<std::size_t>(count));
          theirs.resize(ours.size());
          reference.replica(0).read(run.reference, 1, ours);
          candidate.replica(0).read(run.candidate, scale, theirs);
          for (std::size_t i = 0; i < ours.size(); ++i) {
            if (!std::isfinite(theirs[i] - ours[i])) continue;
            moments.reference.add(ours[i]);
            moments.candidate.add(theirs[i]);
            moments.difference.add(theirs[i] - ours[i]);
          }
        });
      }
    }
  }
  return moments;
}

}  // namespace ttrace
