#pragma once

#include <c10/util/intrusive_ptr.h>

#include <map>
#include <string>

#include "comm/server.h"

namespace c10d {
class Store;
}  // namespace c10d

namespace cohort::comm {

/// Where the members of process groups find each other. It stands in for c10d's TCPStore, which
/// admits anybody.
class StoreServer {
 public:
  explicit StoreServer(const Site& site);

  [[nodiscard]] const Address& address() const { return server_.address(); }

 private:
  Message answer(const Message& request);

  std::map<std::string, Bytes> values_;
  Server server_;
};

/// The keys of `site.store` that begin with `prefix`.
c10::intrusive_ptr<c10d::Store> connect_to_store(const Site& site, const std::string& prefix,
                                                 Seconds timeout);

}  // namespace cohort::comm
