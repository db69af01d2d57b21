#include "ttrace/piece_writer.h"
#include "ttrace/store.h"

namespace ttrace {

struct FileWriter::State : PieceWriter {
  using PieceWriter::PieceWriter;
};

FileWriter::FileWriter(const std::filesystem::path& path) : state_(std::make_unique<State>(path)) {}

FileWriter::~FileWriter() = default;

void FileWriter::add(Record record, const std::byte* values) {
  if (record.missing.empty()) {
    const std::span bytes(values, static_cast<std::size_t>(record.bytes()));
    record.checksum = values_checksum(bytes);
    if (!state_->has_values(record)) state_->write(record, 0, bytes);
  }
  state_->list(std::move(record));
}

void FileWriter::commit(const Header& header, std::span<const Call> calls) {
  state_->commit(header, calls);
}

}  // namespace ttrace
