#include "ttrace/run_info.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <sstream>

namespace ttrace {
namespace {

constexpr std::array<std::string_view, 7> kNameKinds = {"axis",   "module", "type", "weight",
                                                        "buffer", "state",  "input"};
constexpr std::array<std::string_view, 17> kNameRoles = {
    "none",     "data",   "tensor",         "context",   "expert",       "pipeline",
    "dropout",  "weight", "bias",           "scale",     "first_moment", "second_moment",
    "momentum", "labels", "attention_mask", "positions", "statistic"};

/// Splits "key:rest" at its first colon.
std::pair<std::string, std::string> split_key(const std::string& key) {
  const auto colon = key.find(':');
  return {key.substr(0, colon), colon == std::string::npos ? "" : key.substr(colon + 1)};
}

std::optional<double> parse_scale(const std::string& text) {
  const double scale = std::strtod(text.c_str(), nullptr);
  return scale > 0 && std::isfinite(scale) ? std::optional(scale) : std::nullopt;
}

/// For a trace that stores no roles: the first release's, and a LibTorch program's. These are the
/// only names of a framework that the C++ code knows.
NameRole role_from_name(NameOf kind, const std::string& name) {
  using enum NameRole;
  static const std::map<std::pair<NameOf, std::string>, NameRole> kExact = {
      {{NameOf::axis, "dp"}, data},
      {{NameOf::axis, "ddp"}, data},
      {{NameOf::axis, "tp"}, tensor},
      {{NameOf::axis, "cp"}, context},
      {{NameOf::axis, "ep"}, expert},
      {{NameOf::axis, "pp"}, pipeline},
      {{NameOf::type, "Dropout"}, dropout},
      {{NameOf::state, "exp_avg"}, first_moment},
      {{NameOf::state, "exp_avg_sq"}, second_moment},
      {{NameOf::input, "labels"}, labels},
      {{NameOf::input, "attention_mask"}, attention_mask},
      {{NameOf::input, "position_ids"}, positions}};
  const auto has = [&](const char* part) { return name.find(part) != std::string::npos; };
  if (kind == NameOf::module) return has("expert") ? expert : none;
  if (kind == NameOf::buffer && (has("running_") || has("num_batches"))) return statistic;
  if (kind == NameOf::buffer) return has("scale") || has("amax") ? scale : none;
  if (kind == NameOf::weight && name.ends_with("weight")) return weight;
  if (kind == NameOf::weight && name.ends_with("bias")) return bias;
  const auto found = kExact.find({kind, name});
  return found == kExact.end() ? none : found->second;
}

}  // namespace

std::string_view to_string(NameRole role) { return kNameRoles.at(static_cast<std::size_t>(role)); }

RunInfo::RunInfo(std::span<const TraceFile> files) {
  for (std::size_t rank = files.size(); rank-- > 0;) {
    for (const auto& [key, value] : files[rank].header().facts) {
      if (!value.empty()) read_fact(key, value);
    }
  }
  if (!backward_scale) backward_scale = loss_scale;
  if (!has_roles_) batch_axis = "dp";
}

void RunInfo::read_fact(const std::string& key, const std::string& value) {
  const auto [head, name] = split_key(key);
  const auto dtype = parse_dtype(name);
  if (key == "command") command = value;
  if (head == "version") versions[name] = value;
  if (key == "batch_axis") batch_axis = value;
  if (head == "alias") aliases[name] = value;
  if (head == "include" || head == "exclude") patterns[{head, name}] |= value != "0";
  if (key == "outside_parameters")
    outside_parameters = static_cast<int>(std::strtol(value.c_str(), nullptr, 10));
  if (key == "loss_scale") loss_scale = parse_scale(value);
  if (key == "backward_scale") backward_scale = parse_scale(value);
  if (key == "first_loss_scale") first_loss_scale = parse_scale(value);
  if (head == "data") data_settings[name] = value;
  if (key == "loss_reduction") defers_loss_reduction = true;
  if (key == "coarse_reduction") reduces_in_16_bits = true;
  if (key == "fp32_reduction") reduces_in_fp32 = true;
  if (head == "arithmetic" && dtype) matmul_dtypes.insert(*dtype);
  if (head == "arithmetic" && value == "partial") has_partial_autocast = true;
  if (key == "start_state") has_start_state = true;
  if (key == "backward_format") backward_dtype = parse_dtype(value);
  if (head == "cast" && dtype) casts.insert(*dtype);
  if (head == "backward_cast" && dtype) backward_casts.insert(*dtype);
  if (head == "kink") kinks.insert(name);
  if (head == "kink" && value == "elementwise") elementwise_kinks.insert(name);
  if (head == "replicated") replica_axes[name] = value;
  if (head == "coarse_sum") coarse_sums[name] = parse_scale(value).value_or(0);
  if (key == "fp8_calls") fp8_calls = std::strtod(value.c_str(), nullptr);
  if (head == "stale_cast") stale_casts.insert(name);
  if (key == "settings") has_settings = true;
  if (key == "takes_norms") takes_norms = true;
  if (key == "draws_outside_model") draws_outside_model = true;
  if (key == "pending_sync")
    pending_sync = value == "declared" ? PendingSync::declared : PendingSync::unstepped;
  if (key == "dropout") has_dropout = true;
  if (key == "choice") has_topk = true;
  if (head == "dropout_rate") fused_dropout_rates[name] = std::strtod(value.c_str(), nullptr);
  if (key == "padding_flag") padding_flag = value;
  if (key == "dropout_flags") dropout_flags = value;
  if (key == "training") knows_training = true;
  if (head == "frozen") frozen[name] |= value == "held";
  if (head == "stepped_twice") stepped_twice.insert(name);
  if (head == "kept_gradient") kept_gradients.insert(name);
  if (key == "standard_optimizer") has_standard_optimizer = true;
  if (const auto lost = head == "digits" ? parse_lost_digits(value) : std::nullopt)
    lost_digits.push_back(*lost);
  if (head == "compiled") compiled.insert(name);
  if (head == "compiled" && value == "cuda_graph") cuda_graphs.insert(name);
  if (head == "uncompiled") uncompiled[name] = value;
  if (key == "exact") exact = true;
  if (const auto leak = head == "leak" ? parse_leak(value) : std::nullopt) leaks.insert(*leak);
  if (key == "roles") has_roles_ = true;
  if (head != "role") return;
  const auto [kind_text, named] = split_key(name);
  const auto* kind = std::ranges::find(kNameKinds, kind_text);
  const auto* role = std::ranges::find(kNameRoles, value);
  if (kind == kNameKinds.end() || role == kNameRoles.end()) return;  // A later release's.
  roles_[static_cast<NameOf>(kind - kNameKinds.begin())][named] =
      static_cast<NameRole>(role - kNameRoles.begin());
}

NameRole RunInfo::role_of(NameOf kind, const std::string& name) const {
  if (!has_roles_) return role_from_name(kind, name);
  const auto names = roles_.find(kind);
  return names != roles_.end() && names->second.contains(name) ? names->second.at(name)
                                                               : NameRole::none;
}

bool RunInfo::is_expert(std::string module) const {
  while (role_of(NameOf::module, module) != NameRole::expert) {
    const auto dot = module.rfind('.');
    if (dot == std::string::npos || !roles_.contains(NameOf::module)) return false;
    module.resize(dot);
  }
  return true;
}

std::vector<std::string> RunInfo::state_keys(NameRole moment) const {
  if (!has_roles_ && moment == NameRole::momentum) return {};
  if (!has_roles_) return {moment == NameRole::first_moment ? "exp_avg" : "exp_avg_sq"};
  std::vector<std::string> keys;
  if (!roles_.contains(NameOf::state)) return keys;
  for (const auto& [key, role] : roles_.at(NameOf::state)) {
    if (role == moment) keys.push_back(key);
  }
  return keys;
}

OptimizerSettings::OptimizerSettings(const std::string& text) {
  std::istringstream entries(text);
  for (std::string entry; entries >> entry;) {
    const auto equals = entry.rfind('=');
    const std::string value = entry.substr(equals + 1);
    if (const auto dtype = parse_dtype(value)) {
      dtypes[entry.substr(0, equals)] = *dtype;
    } else {
      numbers[entry.substr(0, equals)] = std::strtod(value.c_str(), nullptr);
    }
  }
}

std::string settings_text(const Header& header, const TensorId& update) {
  return header.fact("settings:" + header.fact("group:" + join_name(update.module, update.path)));
}

std::vector<double> recorded_losses(const Header& header) {
  std::vector<double> losses;
  std::istringstream numbers(header.fact("losses"));
  for (std::string number; numbers >> number;)
    losses.push_back(std::strtod(number.c_str(), nullptr));
  return losses;
}

std::optional<long> declared_stage(const Header& header, int chunk) {
  const std::string stage = header.fact("stage:" + std::to_string(chunk));
  return stage.empty() ? std::nullopt : std::optional(std::strtol(stage.c_str(), nullptr, 10));
}

std::string capture_selection(const Header& header) {
  std::string text = "level:" + header.fact("level");
  for (const auto& [key, count] : header.facts) {
    if (key.starts_with("include:") || key.starts_with("exclude:")) text += ", " + key;
  }
  return text;
}

}  // namespace ttrace
