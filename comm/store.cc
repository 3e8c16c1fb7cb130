#include "comm/store.h"

#include <fmt/format.h>
#include <mutex>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace cohort::comm {
namespace {

using namespace std::chrono_literals;

// NOLINTBEGIN(readability-identifier-naming)
/// The part of c10d's Store interface that forming a process group needs.
class StoreClient final : public c10d::Store {
 public:
  StoreClient(MachineInfo machine_info, std::string prefix, Seconds timeout)
      : Store(in_milliseconds(timeout)),
        machine_info_(std::move(machine_info)),
        prefix_(std::move(prefix)),
        socket_(route(machine_info_, machine_info_.store)) {}

  c10::intrusive_ptr<Store> clone() override {
    return connect_to_store(machine_info_, prefix_, timeout_);
  }

  void set(const std::string& key, const std::vector<uint8_t>& value) override { ask(key, value); }
  std::vector<uint8_t> get(const std::string& key) override { return await(key, timeout_); }

  bool check(const std::vector<std::string>& keys) override {
    return std::ranges::all_of(keys, [&](const auto& key) { return ask(key, {}).has_value(); });
  }
  void wait(const std::vector<std::string>& keys) override { wait(keys, timeout_); }
  void wait(const std::vector<std::string>& keys,
            const std::chrono::milliseconds& timeout) override {
    for (const std::string& key : keys) await(key, std::min(timeout, timeout_));
  }

  int64_t add(const std::string& /*key*/, int64_t /*value*/) override { refuse("add"); }
  bool deleteKey(const std::string& /*key*/) override { refuse("delete"); }
  int64_t getNumKeys() override { refuse("count"); }

 private:
  [[noreturn]] static void refuse(std::string_view action) {
    throw std::logic_error(fmt::format("The store cannot {}.", action));
  }

  std::optional<Bytes> ask(const std::string& key, const std::optional<Bytes>& value) {
    const std::scoped_lock lock(mutex_);
    socket_.send(StoreEntry{prefix_ + "/" + key, value});
    return socket_.await<StoreEntry>(timeout_).value;
  }

  Bytes await(const std::string& key, Seconds timeout) {
    const auto began = Clock::now();
    for (auto pause = 1ms; Clock::now() - began < timeout; pause = std::min(2 * pause, 100ms)) {
      if (auto value = ask(key, {})) return std::move(*value);
      std::this_thread::sleep_for(pause);
    }
    throw std::runtime_error(fmt::format("A member of process group {} did not connect.", prefix_));
  }

  MachineInfo machine_info_;
  std::string prefix_;
  std::mutex mutex_;
  Dealer socket_;
};
// NOLINTEND(readability-identifier-naming)

}  // namespace

StoreServer::StoreServer(const MachineInfo& machine_info)
    : server_(machine_info, "store", [this](const Message& request) { return answer(request); }) {}

Message StoreServer::answer(const Message& request) {
  const auto& [key, value] = std::get<StoreEntry>(request);
  if (value) values_[key] = *value;
  const auto found = values_.find(key);
  return found == values_.end() ? StoreEntry{key} : StoreEntry{key, found->second};
}

c10::intrusive_ptr<c10d::Store> connect_to_store(const MachineInfo& machine_info,
                                                 const std::string& prefix, Seconds timeout) {
  return c10::make_intrusive<StoreClient>(machine_info, prefix, timeout);
}

void await_members(c10d::Store& store, int64_t rank, int64_t size) {
  store.set(fmt::format("arrived-{}", rank), "yes");
  for (int64_t other = 0; other < size; ++other) store.wait({fmt::format("arrived-{}", other)});
}

}  // namespace cohort::comm
