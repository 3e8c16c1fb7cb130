#pragma once

#include <c10/util/intrusive_ptr.h>

#include <map>
#include <string>

#include "comm/server.h"

namespace c10d {
class Store;
}  // namespace c10d

namespace cohort::comm {

/// The key-value store in which the members of process groups find each other. It replaces c10d's
/// TCPStore, which has no authentication.
class StoreServer {
 public:
  explicit StoreServer(const MachineInfo& machine_info);

  [[nodiscard]] const Address& address() const { return server_.address(); }

 private:
  Message answer(const Message& request);

  std::map<std::string, Bytes> values_;
  Server server_;
};

/// Returns a client of the store at `machine_info.store`, which puts `prefix` before each key.
c10::intrusive_ptr<c10d::Store> connect_to_store(const MachineInfo& machine_info,
                                                 const std::string& prefix, Seconds timeout);

/// Returns once each of `size` members has called it on a store with the same prefix.
void await_members(c10d::Store& store, int64_t rank, int64_t size);

}  // namespace cohort::comm
