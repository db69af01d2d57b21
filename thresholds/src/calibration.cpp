#include "ttrace/calibration.h"

#include <fmt/format.h>

#include <Eigen/Cholesky>
#include <cmath>
#include <nlohmann/json.hpp>

#include "ttrace/error.h"
#include "ttrace/input_file.h"
#include "ttrace/limits.h"
#include "ttrace/run.h"
#include "ttrace/store.h"

namespace ttrace {
namespace {

using nlohmann::json;

std::string key_of(const TensorId& id) { return fmt::format("{} {}", id.step, to_string(id)); }

int count_in(const json& number, int least) {
  if (!number.is_number_unsigned() || number < least || number > INT32_MAX)
    throw std::runtime_error(number.dump().substr(0, 40) + " is no count");
  return number;
}

double square_in(const json& number) {
  if (!number.is_number() || number < 0)
    throw std::runtime_error(number.dump().substr(0, 40) + " is no sum of squares");
  return number;
}

/// Parsing takes seconds for each 100 MB, so a longer text must first pass `is_as_saved`.
constexpr std::size_t kParsedUnchecked = std::size_t{16} << 20;

/// Whether the bytes are laid out as `save` writes them, and have their checksum.
bool is_as_saved(const std::string& text) {
  constexpr std::string_view kStart = R"({"calibration":)";
  const auto end = text.rfind(R"(,"format":)");
  return text.starts_with(kStart) && end != std::string::npos &&
         text.find(json_checksum(text.substr(kStart.size(), end - kStart.size())), end) !=
             std::string::npos;
}

std::string_view file_of(Calibration::Mode mode) {
  return mode == Calibration::Mode::plain ? kCalibrationFile : kIsolatedCalibrationFile;
}

std::string_view name_of(Calibration::Mode mode) {
  return mode == Calibration::Mode::plain ? "plain" : "isolated";
}

/// The first number among the parts of a name.
double layer_of(const std::string& name) {
  const auto star = kind_of(name).find('*');
  return star == std::string::npos ? 0 : std::strtod(name.substr(star).c_str(), nullptr);
}

/// Fits a power law of the depth to mean squares, and returns its values. The fit is made on
/// logarithms, which lie below their mean, so it is scaled to leave residuals of 1 on average.
std::vector<double> fit_growth(const std::vector<double>& layers,
                               const std::vector<double>& squares) {
  Eigen::Matrix2d normal = Eigen::Vector2d(0, 1e-6).asDiagonal();  // One layer fixes no slope.
  Eigen::Vector2d target = Eigen::Vector2d::Zero();
  const auto basis = [&](std::size_t i) { return Eigen::Vector2d(1, std::log1p(layers[i])); };
  for (std::size_t i = 0; i < layers.size(); ++i) {
    normal += basis(i) * basis(i).transpose();
    target += basis(i) * std::log(squares[i]);
  }
  const Eigen::Vector2d law = normal.ldlt().solve(target);
  std::vector<double> fitted;
  double residuals = 0;
  for (std::size_t i = 0; i < layers.size(); ++i) {
    // One ill-conditioned layer says nothing about the others.
    residuals += std::min(squares[i] / fitted.emplace_back(std::exp(law.dot(basis(i)))), 4.0);
  }
  for (double& value : fitted) value *= residuals / static_cast<double>(fitted.size());
  return fitted;
}

}  // namespace

std::string kind_of(const std::string& name) {
  std::string kind;
  for (std::size_t begin = 0; begin <= name.size();) {
    const auto end = std::min(name.find_first_of(".:#", begin), name.size());
    const bool number = name.find_first_not_of("0123456789", begin) >= end && end > begin;
    kind += (number ? "*" : name.substr(begin, end - begin)) + name.substr(end, 1);
    begin = end + 1;
  }
  return kind;
}

/// A few runs measure a tensor's error well, since it is a sum over many elements. The gain and the
/// worst row are one number a run, and need the other layers.
void Calibration::pool() {
  for (const auto statistic : {&Noise::gain, &Noise::row}) {
    std::map<std::string, std::vector<std::pair<double, Squares*>>> kinds;
    for (auto& [key, squares] : tensors_) {
      const auto name = key.find(' ') + 1;
      if (!(squares.sum.*statistic > 0)) continue;
      kinds[key.substr(0, name) + kind_of(key.substr(name))].emplace_back(
          layer_of(key.substr(name)), &squares);
    }
    for (const auto& [kind, members] : kinds) {
      std::vector<double> layers;
      std::vector<double> means;
      for (const auto& [layer, squares] : members) {
        layers.push_back(members.size() > 3 ? layer : 0);
        means.push_back(squares->sum.*statistic / squares->runs);
      }
      const auto fitted = fit_growth(layers, means);
      for (std::size_t i = 0; i < members.size(); ++i)
        members[i].second->pooled.*statistic = std::sqrt(fitted[i]);
    }
  }
}

int Calibration::runs() const {
  int most = 0;
  for (const auto& [key, squares] : tensors_) most = std::max(most, squares.runs);
  return most;
}

std::vector<int> Calibration::steps() const {
  std::vector<int> steps;
  for (const auto& [step, digest] : digests_) steps.push_back(step);
  return steps;
}

std::string_view Calibration::file() const { return file_of(mode_); }

bool Calibration::describes(int step, std::uint64_t digest) const {
  return digests_.contains(step) && digests_.at(step) == digest;
}

void Calibration::add(const TensorId& id, const Statistics& statistics) {
  const double size = statistics.error + std::abs(statistics.gain) + statistics.row;
  if (!std::isfinite(size * size) || statistics.non_finite > 0) return;
  Squares& squares = tensors_[key_of(id)];
  ++squares.runs;
  squares.sum.error += statistics.error * statistics.error;
  squares.sum.gain += statistics.gain * statistics.gain;
  squares.sum.row += statistics.row * statistics.row;
}

std::optional<Noise> Calibration::noise(const TensorId& id) const {
  const auto found = tensors_.find(key_of(id));
  if (found == tensors_.end()) return std::nullopt;
  const auto& [runs, sum, pooled] = found->second;
  return larger(
      {std::sqrt(sum.error / runs), std::sqrt(sum.gain / runs), std::sqrt(sum.row / runs)}, pooled);
}

void Calibration::save(const std::filesystem::path& folder) const {
  json content = {{"mode", name_of(mode_)},
                  {"jitter", to_string(dtype_)},
                  {"digests", digests_},
                  {"tensors", json::object()}};
  for (const auto& [key, squares] : tensors_) {
    content["tensors"][key] = {squares.runs, squares.sum.error, squares.sum.gain, squares.sum.row};
  }
  // A changed figure would loosen a threshold unnoticed.
  const json file = {
      {"format", kJsonFormat}, {"xxh3", json_checksum(content.dump())}, {"calibration", content}};
  const std::string text = file.dump() + "\n";
  if (std::ssize(text) > kMaxCalibrationBytes) {
    throw Error(fmt::format("cannot write {}", (folder / file_of(mode_)).string()),
                {fmt::format("it would pass the limit of {} MiB", kMaxCalibrationBytes >> 20)},
                "calibrate fewer steps, or capture less");
  }
  write_text(folder / file_of(mode_), text);
}

std::optional<Calibration> Calibration::load(const std::filesystem::path& folder, Mode mode) {
  const auto path = folder / file_of(mode);
  const auto text = read_trace_json(path, kMaxCalibrationBytes);
  if (!text) return std::nullopt;
  try {
    if (text->size() > kParsedUnchecked && !is_as_saved(*text))
      throw std::runtime_error("it fails its checksum");
    const json file = json::parse(*text);
    if (file.at("format") != kJsonFormat)
      throw newer_file(path, count_in(file["format"], 0), kJsonFormat);
    const json& content = file.at("calibration");
    if (file.at("xxh3") != json_checksum(content.dump()))
      throw std::runtime_error("it fails its checksum");
    const auto dtype = parse_dtype(content.at("jitter").get<std::string>());
    if (!dtype || content.at("mode") != name_of(mode))
      throw std::runtime_error("its kind is unknown");
    Calibration calibration(*dtype, mode);
    for (const json& pair : content.at("digests")) {
      if (!pair.at(1).is_number_unsigned()) throw std::runtime_error("a digest is no number");
      calibration.bind(count_in(pair.at(0), 0), pair.at(1));
    }
    for (const auto& [key, sums] : content.at("tensors").items()) {
      calibration.tensors_[key] = {
          count_in(sums.at(0), 1),
          {square_in(sums.at(1)), square_in(sums.at(2)), square_in(sums.at(3))}};
    }
    calibration.pool();
    return calibration;
  } catch (const Error&) {
    throw;
  } catch (const std::exception& failure) {
    throw Error(fmt::format("{} is damaged", path.string()), {failure.what()},
                "record the reference again with --calibrate, or remove this file to do without");
  }
}

}  // namespace ttrace
