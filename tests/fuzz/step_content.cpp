#include "step_content.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "ttrace/limits.h"
#include "ttrace/store.h"
#include "ttrace/trace_file.h"

namespace ttrace::fuzz {
namespace {

constexpr std::int64_t kMostStored = 4096;

constexpr std::array kNames = {"",          "0",         "weight",   "weight.exp_avg",
                               "a.b",       "<op>",      "a.<topk>", "a.<dropout>",
                               "<random>",  "input",     "0@1",      "<backward op>",
                               "experts.0", "call 0\nx", "@2",       "\xff"};
constexpr std::array kFacts = {"stage:0",         "stage:1",
                               "loss_scale",      "loss_reduction",
                               "steps",           "level",
                               "backward_format", "dropout",
                               "choice",          "kink:",
                               "alias:0.weight",  "include:a",
                               "cast:float16",    "arithmetic:bfloat16"};
constexpr std::array kFactValues = {"",    "0",     "1",        "-1",       "0:9",    "1e999",
                                    "nan", "65536", "deferred", "bfloat16", "layers", "1.weight"};
constexpr std::array<double, 7> kNumbers = {0, -1, 0.5, 1e-320, 1e308, INFINITY, NAN};

void change(Choices& choices, auto& number) {
  number = static_cast<std::decay_t<decltype(number)>>(choices.number(number));
}

void edit_shape(Choices& choices, Shape& shape) {
  const auto dim = choices.below(shape.size());
  switch (shape.empty() ? 0 : choices.below(4)) {
    case 0: shape.insert(shape.begin() + choices.below(shape.size() + 1), choices.number(1)); break;
    case 1: shape.erase(shape.begin() + dim); break;
    case 2: std::swap(shape[dim], shape.back()); break;
    default: change(choices, shape[dim]);
  }
}

void edit_layout(Choices& choices, Layout& layout, const Header& header) {
  if (layout.empty() || choices.below(4) == 0)
    layout.push_back({{choices.below(2) == 0 ? "tp" : "dp", header.rank, header.world_size}});
  auto& [at, split] = choices.pick(layout);
  switch (choices.below(6)) {
    case 0: split.kind = static_cast<Split::Kind>(choices.below(5)); break;
    case 1: change(choices, split.dim); break;
    case 2: change(choices, split.sections.emplace_back(1)); break;
    case 3: change(choices, at.index); break;
    case 4: change(choices, at.size); break;
    default: layout.clear();
  }
}

}  // namespace

StepContent::StepContent(const std::filesystem::path& path) {
  const TraceFile file(path);
  header_ = file.header();
  calls_ = file.calls();
  for (const RecordView& entry : file.records()) {
    const auto* values = reinterpret_cast<const char*>(file.values(entry).data);
    tensors_.push_back({entry.record(), {values, static_cast<std::size_t>(entry.bytes())}});
  }
}

void StepContent::edit(Choices& choices) {
  const auto part = choices.below(8);
  if (part == 0 || tensors_.empty()) return edit_header(choices);
  part <= 2 ? edit_call(choices) : edit_tensor(choices);
}

void StepContent::edit_header(Choices& choices) {
  switch (choices.below(8)) {
    case 0: change(choices, header_.world_size); break;
    case 1: header_.axes.push_back({choices.below(2) == 0 ? "dp" : "pp", header_.rank, 2}); break;
    case 2:
      std::erase_if(tensors_, [role = static_cast<Role>(choices.below(11))](const Stored& tensor) {
        return tensor.record.id.role == role;
      });
      break;
    default: {
      const char* key = choices.pick(kFacts);
      header_.facts[key] = choices.pick(kFactValues);
    }
  }
}

void StepContent::edit_call(Choices& choices) {
  Call& call = choices.pick(calls_);
  switch (choices.below(10)) {
    case 0: call.module = choices.pick(kNames); break;
    case 1: call.module = choices.pick(calls_).module; break;
    case 2: call.type = choices.pick(kNames); break;
    case 3: change(choices, call.index); break;
    case 4: change(choices, call.microbatch); break;
    case 5: change(choices, call.chunk); break;
    case 6: change(choices, call.parent); break;
    case 7: call.recomputed = !call.recomputed; break;
    case 8: change(choices, choices.below(2) == 0 ? call.entered : call.left); break;
    default: calls_.push_back(Call(call));
  }
}

void StepContent::edit_tensor(Choices& choices) {
  const auto row = choices.below(tensors_.size());
  auto& [record, values] = tensors_[row];
  switch (choices.below(14)) {
    case 0: record.id.module = choices.pick(kNames); break;
    case 1: record.id.path = choices.pick(kNames); break;
    case 2: record.id.role = static_cast<Role>(choices.below(11)); break;
    case 3: change(choices, record.call_row); break;
    case 4: record.dtype = static_cast<DType>(choices.below(13)); break;
    case 5: edit_shape(choices, record.shape); break;
    case 6: edit_layout(choices, record.layout, header_); break;
    case 7: record.flat = Slice{choices.number(0), choices.number(8)}; break;
    case 8: record.missing = choices.pick(kNames); break;
    case 9:
      (choices.below(2) == 0 ? record.scale : record.replaced).emplace(choices.pick(kNumbers));
      break;
    case 10: values = choices.take(4); break;
    case 11: values.insert(choices.below(values.size() / 4) * 4, choices.take(4)); break;
    case 12: tensors_.erase(tensors_.begin() + row); break;
    default: tensors_.push_back(Stored(tensors_[row]));
  }
}

void StepContent::write(const std::filesystem::path& path) const {
  FileWriter writer(path);
  for (auto [record, values] : tensors_) {
    if (!is_activation(record.id.role)) {
      record.call_row = -1;
    } else if (record.call_row >= 0 && record.call_row < std::ssize(calls_)) {
      record.id.module = calls_[record.call_row].module;
    }
    check_record(record, calls_);  // Otherwise there is no telling how many values it needs.
    const Slice stored = record.stored();
    if (stored.size() > kMostStored) record.flat = Slice{stored.begin, stored.begin + kMostStored};
    while (std::ssize(values) <= record.bytes())
      values += values.empty() ? std::string(1, 0) : values;
    writer.add(record, reinterpret_cast<const std::byte*>(values.data()));
  }
  writer.commit(header_, calls_);
}

}  // namespace ttrace::fuzz
