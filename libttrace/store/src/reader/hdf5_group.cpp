#include <algorithm>
#include <bit>

#include "hdf5_object.h"
#include "ttrace/limits.h"

namespace ttrace::hdf5 {
namespace {

/// A signature, a version and a type before a tree node's content, and a checksum after it.
constexpr std::uint64_t kNodeOverhead = 10;
/// The hash of a link's name, and its place in the heap.
constexpr std::uint64_t kLinkRecordSize = 11;
constexpr std::uint64_t kNameTree = 5;
constexpr std::uint64_t kSoftLink = 2;

/// The "fractal heap" that holds a large group's links. Its blocks form rows of four, and from the
/// third row on each row's are twice as large. A block past a certain size is a table of blocks.
class LinkHeap {
 public:
  LinkHeap(Source& source, std::uint64_t address) : source_(source), address_(address) {
    const std::string header = source.read_checked(address, 146, "FRHP");
    Cursor in(header);
    in.expect(1, 0, "heap version");
    in.expect(2, 7, "size of a heap's ids");
    in.expect(2, 0, "size of a heap's filters");
    in.take(1 + 4 + (3 * 8));
    // Nothing here needs the summary of its free space, but h5py reads it when it walks a file.
    if (const auto space = in.number(8); space != kNoAddress)
      std::ignore = source.read_checked(space, 82, "FSHD");
    in.take(8 * 8);
    in.expect(2, kWidth, "heap width");
    first_size_ = in.number(8);
    largest_block_ = in.number(8);
    in.expect(2, 32, "size of a heap's offsets");
    in.take(2);
    const auto root = in.number(8);
    const auto rows = in.number(2);
    if (!std::has_single_bit(first_size_) || first_size_ < 64 ||
        largest_block_ < 2 * kWidth * first_size_ ||
        std::max(first_size_, largest_block_) > 1 << 20 || rows > 32) {
      fail_at(address);
    }
    if (root == kNoAddress) return;
    rows == 0 ? add_block(root, 0, first_size_) : add_table(root, 0, rows);
  }

  [[nodiscard]] Link link(Cursor id) const {
    id.expect(1, 0, "kind of heap id");
    const auto offset = id.number(4);
    auto block = blocks_.upper_bound(offset);
    if (block == blocks_.begin()) fail_at(address_);
    --block;
    Cursor in(block->second);
    in.take(offset - block->first);
    return parse_link(Cursor(in.take(id.number(2))));
  }

 private:
  static constexpr std::uint64_t kWidth = 4;
  /// A signature, a version, the heap's address and the block's offset in the heap.
  static constexpr std::size_t kPrefix = 17;

  void check_place(Cursor& in, std::uint64_t offset) const {
    in.expect(1, 0, "heap block version");
    in.expect(8, address_, "heap address");
    in.expect(4, offset, "heap offset");
  }

  /// Its checksum follows its prefix, and is that of the block with zeros in this place.
  void add_block(std::uint64_t address, std::uint64_t offset, std::uint64_t size) {
    std::string block = source_.read(address, size);
    const auto sum = Cursor(std::string_view(block).substr(kPrefix)).number(kChecksumSize);
    block.replace(kPrefix, kChecksumSize, kChecksumSize, '\0');
    Cursor in(block);
    if (in.take(4) != "FHDB" || lookup3(block) != sum) fail_at(address);
    check_place(in, offset);
    blocks_[offset] = std::move(block);
  }

  void add_table(std::uint64_t address, std::uint64_t offset, std::uint64_t rows) {
    const std::string table =
        source_.read_checked(address, kPrefix + (rows * kWidth * 8) + kChecksumSize, "FHIB");
    Cursor in(table);
    check_place(in, offset);
    for (std::uint64_t row = 0; row < rows; ++row) {
      const auto size = first_size_ << (std::max<std::uint64_t>(row, 1) - 1);
      for (std::uint64_t column = 0; column < kWidth; ++column, offset += size) {
        const auto child = in.number(8);
        if (child == kNoAddress) continue;
        size <= largest_block_
            ? add_block(child, offset, size)
            : add_table(child, offset, std::bit_width(size / (first_size_ * kWidth)));
      }
    }
  }

  Source& source_;
  std::uint64_t address_;
  std::uint64_t first_size_ = 0;
  std::uint64_t largest_block_ = 0;
  std::map<std::uint64_t, std::string> blocks_;  ///< By their offsets in the heap.
};

/// The "version 2 B-tree" that has a record for each link in the heap.
class LinkTree {
 public:
  LinkTree(Source& source, const Object& group) : source_(source), heap_(source, group.heap) {
    const std::string header = source.read_checked(group.tree, 38, "BTHD");
    Cursor in(header);
    check_kind(in);
    const auto node_size = in.number(4);
    in.expect(2, kLinkRecordSize, "size of a tree's records");
    const auto depth = in.number(2);
    in.take(2);
    if (node_size < 64 || node_size > 1 << 16 || depth > 16) fail_at(group.tree);

    // A pointer to a node says how many records it has, and how many there are from it down.
    std::uint64_t capacity = (node_size - kNodeOverhead) / kLinkRecordSize;
    count_size_ = field_size(capacity);
    total_sizes_ = {0};
    for (std::uint64_t level = 1; level < depth; ++level) {
      const auto pointer = pointer_size(level);
      const auto records = (node_size - kNodeOverhead - pointer) / (kLinkRecordSize + pointer);
      capacity = ((records + 1) * capacity) + records;
      total_sizes_.push_back(field_size(capacity));
    }
    if (const auto root = in.number(8); root != kNoAddress) add_node(root, in.number(2), depth);
  }

  [[nodiscard]] std::vector<Link> take() { return std::move(links_); }

 private:
  static void check_kind(Cursor& in) {
    in.expect(1, 0, "tree version");
    in.expect(1, kNameTree, "kind of tree");
  }

  [[nodiscard]] std::uint64_t pointer_size(std::uint64_t level) const {
    return level == 0 ? 0 : 8 + count_size_ + total_sizes_[level - 1];
  }

  void add_node(std::uint64_t address, std::uint64_t records, std::uint64_t level) {
    if (links_.size() + records > kMaxRows) throw Failure("its datasets are past the limit");
    const std::string node = source_.read_checked(
        address,
        kNodeOverhead + (records * kLinkRecordSize) + ((records + 1) * pointer_size(level)),
        level == 0 ? "BTLF" : "BTIN");
    Cursor in(node);
    check_kind(in);
    for (std::uint64_t i = 0; i < records; ++i) {
      const auto hash = in.number(4);
      if (lookup3(links_.emplace_back(heap_.link(Cursor(in.take(7)))).name) != hash)
        fail_at(address);
    }
    while (in.left() > 0) {
      const auto child = in.number(8);
      add_node(child, in.number(count_size_), level - 1);
      in.take(total_sizes_[level - 1]);
    }
  }

  Source& source_;
  LinkHeap heap_;

  std::size_t count_size_ = 0;
  std::vector<std::size_t> total_sizes_;  ///< By the level of the node that is pointed to.
  std::vector<Link> links_;
};

/// A group in the original format: a B-tree whose leaves list the links, and a heap of names.
std::vector<Link> read_symbol_table(Source& source, const Object& group) {
  const std::string header = source.read(group.heap, 32);
  Cursor heap(header);
  if (!heap.take(8).starts_with("HEAP")) fail_at(group.heap);
  const auto size = heap.number(8);
  heap.take(8);  // Its free list.
  if (size > std::uint64_t{16} * kMaxRows) fail_at(group.heap);
  const std::string names = source.read(heap.number(8), size);

  std::vector<Link> links;
  for (std::vector nodes = {group.tree}; !nodes.empty();) {
    const auto address = nodes.back();
    nodes.pop_back();
    const std::string start = source.read(address, 8);
    const bool leaf = start.starts_with("SNOD");
    if (!leaf && !start.starts_with("TREE")) fail_at(address);
    const auto count = Cursor(std::string_view(start).substr(6)).number(2);
    if (links.size() + nodes.size() > kMaxRows) throw Failure("its datasets are past the limit");
    // An inner node first points to its two siblings.
    const std::string entries = source.read(address + (leaf ? 8 : 24), count * (leaf ? 40 : 16));
    for (Cursor in(entries); in.left() > 0;) {
      const auto name_offset = std::min(in.number(8), size);
      const auto target = in.number(8);
      if (leaf) {
        const auto name = Cursor(std::string_view(names).substr(name_offset, kMaxNameBytes)).text();
        if (Cursor(in.take(24)).number(4) == kSoftLink) refuse_link(name);
        links.push_back({std::string(name), target});
      } else {
        nodes.push_back(target);
      }
    }
  }
  return links;
}

}  // namespace

std::vector<Link> read_links(Source& source, const Object& group) {
  if (group.symbol_table) return read_symbol_table(source, group);
  return group.heap == kNoAddress ? group.links : LinkTree(source, group).take();
}

}  // namespace ttrace::hdf5
