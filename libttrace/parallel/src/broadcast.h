#pragma once

#include <nlohmann/json.hpp>

#include "ttrace/communicator.h"
#include "ttrace/error.h"

namespace ttrace {

/// Gives every rank the root's values. They travel as MessagePack, which unlike JSON text keeps NaN
/// and names that are not UTF-8.
template <typename... Fields>
void broadcast_fields(Communicator& communicator, int root, Fields&... fields) {
  const bool sends = communicator.rank() == root;
  std::vector<std::uint8_t> bytes;
  if (sends) bytes = nlohmann::json::to_msgpack(std::tie(fields...));
  auto size = bytes.size();
  communicator.broadcast(std::as_writable_bytes(std::span(&size, 1)), root);
  bytes.resize(size);
  communicator.broadcast(std::as_writable_bytes(std::span(bytes)), root);
  if (sends) return;
  try {
    std::tie(fields...) = nlohmann::json::from_msgpack(bytes).get<std::tuple<Fields...>>();
  } catch (const nlohmann::json::exception& failure) {
    throw Error("the ranks do not understand each other", {failure.what()},
                "install one version on all nodes");
  }
}

}  // namespace ttrace
