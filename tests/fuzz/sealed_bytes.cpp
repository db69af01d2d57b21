#include "sealed_bytes.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "reader/hdf5_object.h"
#include "ttrace/checksum.h"
#include "ttrace/run.h"

namespace ttrace::fuzz {
namespace {

constexpr std::size_t kLargestBlock = 4096;
constexpr std::size_t kHeapBlockSeal = 17;

template <typename Number>
std::string bytes_of(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}

/// A heap's block has its checksum inside, and counts it as zeros.
std::string structure_seal(std::string_view bytes) {
  std::string block(bytes);
  if (block.starts_with("FHDB")) block.replace(kHeapBlockSeal, 4, 4, '\0');
  return bytes_of(hdf5::lookup3(block));
}

void replace_all(std::string& text, std::string_view from, std::string_view to) {
  for (auto at = text.find(from); at != std::string::npos; at = text.find(from, at))
    text.replace(at, from.size(), to);
}

}  // namespace

StepBytes::StepBytes(const std::filesystem::path& path) : bytes_(read_text(path)) {
  const InputFile file(path, InputFile::Origin::trace);
  hdf5::Source source(file);
  for (const hdf5::Link& link : hdf5::read_root(source).links) {
    const hdf5::Object table = hdf5::read_object(source, link.address);
    if (!table.values || table.values->size == 0) continue;
    tables_.push_back({table.values->address, table.values->size,
                       bytes_.find(bytes_of(table.attribute("xxh3")))});
  }
  find_structures();
}

/// By trial, so as to owe nothing to the reader's idea of their sizes.
void StepBytes::find_structures() {
  const std::string_view all = bytes_;
  for (const std::string_view signature :
       {"\x89HDF", "OHDR", "OCHK", "FRHP", "FHIB", "FHDB", "FSHD", "BTHD", "BTIN", "BTLF"}) {
    const bool inside = signature == "FHDB";
    for (auto at = all.find(signature); at != std::string::npos; at = all.find(signature, at + 1)) {
      for (std::size_t size = inside ? 512 : 8; size < std::min(kLargestBlock, all.size() - at);
           size += inside ? size : 1) {
        const auto seal = at + (inside ? kHeapBlockSeal : size);
        if (all.substr(seal, 4) != structure_seal(all.substr(at, size))) continue;
        structures_.push_back({at, size, seal});
        break;
      }
    }
  }
}

void StepBytes::edit(Choices& choices) {
  const Sealed& part = choices.pick(choices.below(3) == 0 ? tables_ : structures_);
  const auto at = part.begin + choices.below(part.size);
  const auto size = std::min(std::size_t{1} << choices.below(4), bytes_.size() - at);
  std::int64_t value = 0;
  std::memcpy(&value, &bytes_[at], size);
  // Another structure's address makes a cycle, or gives a structure of the wrong kind.
  value = choices.below(8) == 0 ? choices.pick(structures_).begin : choices.number(value);
  std::memcpy(&bytes_[at], &value, size);
}

std::string StepBytes::sealed() const {
  std::string bytes = bytes_;
  const std::string_view all = bytes;
  for (const auto& [begin, size, seal] : tables_)
    bytes_of(checksum(std::as_bytes(std::span(all.substr(begin, size))))).copy(&bytes[seal], 8);
  for (const auto& [begin, size, seal] : structures_)
    structure_seal(all.substr(begin, size)).copy(&bytes[seal], 4);
  return bytes;
}

std::string edited_json(std::string text, Choices& choices) {
  // The checksum is of the shortest spelling with sorted keys, so these keep to it.
  static constexpr std::array kValues = {
      "null",
      "true",
      "0",
      "-1",
      "0.5",
      "2",
      "1e+308",
      "4294967296",
      "[]",
      "[0,9]",
      "{}",
      "\"\"",
      "\"bfloat16\"",
      "\"bool\"",
      "[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]"};
  static constexpr std::array kLastKeys = {"", R"(,"substitution":"activations")",
                                           R"(,"substitution":0)", R"(,"weights_from":"a")",
                                           R"(,"without_dropout":[])"};
  replace_all(text, "\n ", "\n");
  replace_all(text, "\": ", "\":");
  std::erase(text, '\n');
  const std::string prefix = R"({"calibration":)";
  const bool calibration = text.starts_with(prefix);
  text = calibration ? text.substr(prefix.size(), text.rfind(",\"format\"") - prefix.size())
                     : text.substr(0, text.rfind(",\"xxh3\"")) + choices.pick(kLastKeys) + "}";
  while (!choices.done()) {
    const auto before = text.find_first_of(":[,", choices.below(text.size()));
    const auto after = before == std::string::npos ? before : text.find_first_of(",]}", before + 1);
    if (after == std::string::npos) continue;
    text.replace(before + 1, after - before - 1,
                 choices.below(8) == 0 ? choices.take(choices.below(16)) : choices.pick(kValues));
  }
  const std::string seal = R"(,"xxh3":")" + json_checksum(text) + "\"}";
  return calibration ? prefix + text + ",\"format\":1" + seal
                     : text.substr(0, text.size() - 1) + seal;
}

}  // namespace ttrace::fuzz
