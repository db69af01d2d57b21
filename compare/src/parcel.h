#pragma once

#include <cstring>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "ttrace/communicator.h"
#include "ttrace/error.h"
#include "ttrace/record.h"

namespace ttrace {

/// Carries values between the members of a communicator, which all run the same build.
class Parcel {
 public:
  /// Gives every member the root's values.
  template <typename... Fields>
  static void broadcast(Communicator& communicator, int root, Fields&... fields) {
    Parcel parcel(communicator.rank() == root);
    if (parcel.packing_) parcel.all(fields...);
    auto size = parcel.bytes_.size();
    communicator.broadcast(std::as_writable_bytes(std::span(&size, 1)), root);
    parcel.bytes_.resize(size);
    communicator.broadcast(parcel.bytes_, root);
    if (!parcel.packing_) parcel.all(fields...);
  }

 private:
  explicit Parcel(bool packing) : packing_(packing) {}

  template <typename... Fields>
  void all(Fields&... fields) {
    (pass(fields), ...);
  }

  void pass_bytes(std::span<std::byte> field) {
    if (packing_) {
      bytes_.insert(bytes_.end(), field.begin(), field.end());
      return;
    }
    if (field.size() > bytes_.size() - position_)
      throw Error("the ranks do not understand each other", {}, "install one version on all nodes");
    if (!field.empty()) std::memcpy(field.data(), &bytes_[position_], field.size());
    position_ += field.size();
  }

  template <typename Plain>
    requires std::is_trivially_copyable_v<Plain>
  void pass(Plain& value) {
    pass_bytes(std::as_writable_bytes(std::span(&value, 1)));
  }

  template <typename Sequence>
  void pass_size(Sequence& sequence) {
    auto size = sequence.size();
    pass(size);
    sequence.resize(size);
  }

  void pass(std::string& text) {
    pass_size(text);
    pass_bytes(std::as_writable_bytes(std::span(text)));
  }

  template <typename Item>
  void pass(std::vector<Item>& items) {
    pass_size(items);
    for (Item& item : items) pass(item);
  }

  void pass(std::map<std::string, std::string>& facts) {
    std::vector<std::pair<std::string, std::string>> pairs(facts.begin(), facts.end());
    pass_size(pairs);
    for (auto& [key, value] : pairs) all(key, value);
    facts = {pairs.begin(), pairs.end()};
  }

  void pass(Problem& p) { all(p.summary, p.evidence, p.help); }
  void pass(Coordinate& c) { all(c.axis, c.index, c.size); }
  void pass(Placement& p) { all(p.at, p.split.kind, p.split.dim, p.split.sections); }
  void pass(Header& h) { all(h.run_id, h.step, h.rank, h.world_size, h.axes, h.facts); }
  void pass(Call& c) {
    all(c.module, c.type, c.index, c.microbatch, c.chunk, c.parent, c.recomputed, c.entered,
        c.left);
  }
  void pass(Record& r) {
    all(r.id.step, r.id.module, r.id.call, r.id.role, r.id.path, r.id.recomputed);
    all(r.call_row, r.dtype, r.shape, r.layout, r.flat, r.missing, r.scale, r.replaced, r.checksum);
  }

  bool packing_;
  std::vector<std::byte> bytes_;
  std::size_t position_ = 0;
};

}  // namespace ttrace
