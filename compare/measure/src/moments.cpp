#include "measure/moments.h"

#include <algorithm>
#include <cmath>

namespace ttrace {

void MeanAndVariance::add(double value) {
  const double before = value - mean;
  mean += before / ++count;
  variance += ((before * (value - mean)) - variance) / count;
}

PairMoments moments_of(const Alignment& alignment, double scale) {
  constexpr std::int64_t kMaxRead = 1 << 22;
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
