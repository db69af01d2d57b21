#include "hdf5_object.h"

#include <fmt/format.h>

namespace ttrace::hdf5 {
namespace {

constexpr std::string_view kFileSignature = "\x89HDF\r\n\x1a\n";
constexpr std::size_t kSuperblockSize = 48;
/// Up to the address of the root group.
constexpr std::size_t kOldSuperblockSize = 72;
constexpr std::size_t kMaxHeaderBlocks = 64;

enum class Message : std::uint16_t {
  dataspace = 1,
  link_info = 2,
  datatype = 3,
  link = 6,
  external_files = 7,
  layout = 8,
  filters = 11,
  attribute = 12,
  continuation = 16,
  symbol_table = 17,
  attribute_info = 21,
};

std::uint64_t count_elements(Cursor in) {
  const bool old = in.number(1) == 1;
  const auto dims = in.number(1);
  in.take(1);
  std::uint64_t count = in.number(1) == 2 ? 0 : 1;  // 2 is a space without even a scalar.
  in.take(old ? 4 : 0);
  for (std::uint64_t dim = 0; dim < dims; ++dim) {
    if (__builtin_mul_overflow(count, in.number(8), &count))
      throw Failure("it has a dataset of more than 2^64 elements");
  }
  return count;
}

/// h5py writes the first version, which pads each part to 8 bytes.
void add_attribute(Cursor in, Object& object) {
  const auto version = in.number(1);
  in.take(1);
  const auto part_size = [&] { return version == 1 ? (in.number(2) + 7) / 8 * 8 : in.number(2); };
  const auto name_size = part_size();
  const auto type_size = part_size();
  const auto space_size = part_size();
  in.take(version >= 3 ? 1 : 0);  // The name's encoding.
  const std::string name(Cursor(in.take(name_size)).text());
  Cursor type(in.take(type_size));
  const auto elements = count_elements(Cursor(in.take(space_size)));
  // The low 4 bits are the class, and bit 8 is set for big-endian numbers.
  const bool integer = (type.number(4) & 0x10F) == 0;
  if (integer && elements == 1) object.attributes[name] = in.number(type.number(4));
}

void check_attribute_info(Cursor in) {
  in.take(1);
  in.take((in.number(1) & 1) != 0 ? 2 : 0);  // The count of attributes ever made.
  if (in.number(8) != kNoAddress)
    throw Failure("more attributes were added to it than ttrace can read");
}

Extent parse_storage(Cursor in) {
  in.take(1);
  const auto kind = in.number(1);
  if (kind == 2) throw Rewritten("it has a chunked dataset");
  if (kind != 1) throw Failure("it has a dataset that is not stored in one piece");
  return {.address = in.number(8), .size = in.number(8)};
}

void add_link_info(Cursor in, Object& object) {
  in.expect(1, 0, "group version");
  in.take((in.number(1) & 1) != 0 ? 8 : 0);  // The count of links ever made.
  object.heap = in.number(8);
  object.tree = in.number(8);
}

/// `gap` bytes follow each message's flags. Appends the header's continuation blocks to `more`.
void add_messages(Cursor in, std::size_t gap, Object& object, std::vector<Extent>& more) {
  const std::size_t kind_size = object.checksummed ? 1 : 2;
  while (in.left() >= kind_size + 3 + gap) {
    const auto kind = static_cast<Message>(in.number(kind_size));
    const auto size = in.number(2);
    if ((in.number(1) & 2) != 0) throw Failure("it has HDF5 objects that share a description");
    in.take(gap);
    Cursor body(in.take(size));
    switch (kind) {
      case Message::dataspace: object.elements = count_elements(body); break;
      case Message::link_info: add_link_info(body, object); break;
      case Message::datatype: object.type = body.take(size); break;
      case Message::link: object.links.push_back(parse_link(body)); break;
      case Message::external_files: throw Failure("it has a dataset that lies in another file");
      case Message::layout: object.values = parse_storage(body); break;
      case Message::filters: throw Rewritten("it has a compressed or otherwise filtered dataset");
      case Message::attribute: add_attribute(body, object); break;
      case Message::continuation: more.push_back({body.number(8), body.number(8)}); break;
      case Message::attribute_info: check_attribute_info(body); break;
      case Message::symbol_table:
        object.symbol_table = true;
        object.tree = body.number(8);
        object.heap = body.number(8);
        break;
      default: break;
    }
  }
}

}  // namespace

std::uint64_t Object::attribute(const std::string& name) const {
  const auto found = attributes.find(name);
  if (found == attributes.end()) throw Failure(fmt::format("it lacks the attribute '{}'", name));
  return found->second;
}

Object read_root(Source& source) {
  const std::string start = source.peek(0, kOldSuperblockSize);
  if (start.empty()) throw Failure("it is empty");
  if (start.starts_with("version https://git-lfs"))
    throw Failure("it is a Git LFS pointer, and `git lfs pull` fetches the file");
  if (!start.starts_with(kFileSignature)) throw Failure("it does not begin as an HDF5 file does");
  if (start.size() < kOldSuperblockSize) throw Failure("it ends inside HDF5's first structure");
  const char version = start[kFileSignature.size()];
  if (version != 0 && version != 2 && version != 3)
    throw Failure("it is in a version of HDF5's format that ttrace does not write");

  const bool old = version == 0;
  const std::string superblock = old ? start.substr(kFileSignature.size())
                                     : source.read_checked(0, kSuperblockSize, kFileSignature);
  Cursor in(superblock);
  in.take(old ? 5 : 1);  // Versions.
  in.expect(1, 8, "size of addresses");
  in.expect(1, 8, "size of lengths");
  in.take(old ? 9 : 1);  // The sizes of tree nodes, and flags.
  in.expect(8, 0, "base address");
  const auto extension = in.number(8);
  if (const auto end = in.number(8); end > source.size())
    throw Failure(fmt::format("it has {} of its {} bytes", source.size(), end));
  if (extension != kNoAddress) std::ignore = read_object(source, extension);
  in.take(old ? 16 : 0);  // The file driver's block, and the root's name.
  return read_object(source, in.number(8));
}

Object read_object(Source& source, std::uint64_t address) {
  const std::string start = source.peek(address, 34);
  Cursor in(start);
  Object object{.checksummed = start.starts_with("OHDR\x02")};
  std::vector<Extent> more;
  std::size_t gap = 3;
  if (object.checksummed) {
    in.take(5);
    const auto flags = in.number(1);
    in.take((flags & 0x20) != 0 ? 16 : 0);  // Four timestamps.
    in.take((flags & 0x10) != 0 ? 4 : 0);   // When attributes move to a heap.
    const auto size = in.number(std::size_t{1} << (flags & 3));
    if (!source.holds(address, size)) fail_at(address);
    const std::size_t prefix = start.size() - in.left();
    gap = (flags & 4) != 0 ? 2 : 0;
    const std::string first = source.read_checked(address, prefix + size + kChecksumSize, "");
    add_messages(Cursor(std::string_view(first).substr(prefix)), gap, object, more);
  } else {
    if (in.number(2) != 1) fail_at(address);
    in.take(6);  // The counts of messages and of links to the object.
    more.push_back({address + 16, in.number(4)});
  }
  for (std::size_t i = 0; i < more.size(); ++i) {
    const auto [at, size] = more[i];
    if (i == kMaxHeaderBlocks || size > kMaxStructureBytes) fail_at(address);
    const std::string block =
        object.checksummed ? source.read_checked(at, size, "OCHK") : source.read(at, size);
    add_messages(Cursor(block), gap, object, more);
  }
  return object;
}

Link parse_link(Cursor in) {
  in.expect(1, 1, "link version");
  const auto flags = in.number(1);
  const bool hard = (flags & 8) == 0 || in.number(1) == 0;
  in.take((flags & 4) != 0 ? 8 : 0);     // Its number in the order of creation.
  in.take((flags & 0x10) != 0 ? 1 : 0);  // The name's encoding.
  std::string name(in.take(in.number(std::size_t{1} << (flags & 3))));
  if (!hard) refuse_link(name);
  return {std::move(name), in.number(8)};
}

void refuse_link(std::string_view name) {
  throw Failure(fmt::format("its '{}' is an HDF5 link, and none is followed", name));
}

}  // namespace ttrace::hdf5
