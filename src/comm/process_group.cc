#include "comm/process_group.h"

#include <ATen/ops/cat.h>

#include <format>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "comm/gloo.h"
#include "comm/store.h"

namespace cohort::comm {

struct ProcessGroup::Connection {
  c10::intrusive_ptr<c10d::Backend> backend;
  Traffic traffic;
};

ProcessGroup::ProcessGroup(const Site& site, const std::string& name, int rank, int size,
                           Seconds timeout)
    : rank_(rank), size_(size) {
  if (size == 1) return;
  const auto store = connect_to_store(site, name, timeout);
  connection_ = std::make_shared<Connection>(
      Connection{make_gloo(store, rank, size, site.host, in_milliseconds(timeout))});
}

ProcessGroup::Traffic ProcessGroup::traffic() const {
  return connection_ ? connection_->traffic : Traffic();
}

Pending<std::vector<at::Tensor>> ProcessGroup::all_gather(std::vector<at::Tensor> shards) const {
  if (size_ == 1 || shards.empty()) return [shards = std::move(shards)] { return shards; };
  std::vector<at::Tensor> bytes(shards.size());
  std::ranges::transform(shards, bytes.begin(),
                         [](const auto& shard) { return shard.view(at::kByte); });
  at::Tensor mine = at::cat(bytes);
  at::Tensor all = mine.new_empty({size_ * mine.numel()});
  ++connection_->traffic.gathers;
  connection_->traffic.gathered_bytes += all.numel() - mine.numel();
  const auto work = connection_->backend->_allgather_base(all, mine);
  return [work, by_rank = all.view({size_, -1}), shards = std::move(shards)] {
    work->wait();
    std::vector<at::Tensor> wholes;
    int64_t offset = 0;
    for (const at::Tensor& shard : shards) {
      const auto size = static_cast<int64_t>(shard.nbytes());
      wholes.push_back(by_rank.narrow(1, offset, size).reshape(-1).view(shard.scalar_type()));
      offset += size;
    }
    return wholes;
  };
}

Pending<at::Tensor> ProcessGroup::reduce_scatter(const at::Tensor& whole,
                                                 at::ScalarType dtype) const {
  if (size_ == 1) return [whole] { return whole; };
  at::Tensor input = whole.to(dtype);
  at::Tensor part = input.new_empty({input.numel() / size_});
  return [work = connection_->backend->_reduce_scatter_base(part, input), part] {
    work->wait();
    return part;
  };
}

Pending<at::Tensor> ProcessGroup::all_reduce(const at::Tensor& values, at::ScalarType dtype) const {
  if (size_ == 1) return [values] { return values; };
  std::vector sums = {values.to(dtype)};
  return [work = connection_->backend->allreduce(sums), sum = sums[0]] {
    work->wait();
    return sum;
  };
}

Pending<void> ProcessGroup::broadcast(const at::Tensor& values, int root) const {
  if (size_ == 1) return [] {};
  std::vector tensors = {values};
  c10d::BroadcastOptions options;
  options.rootRank = root;
  return [work = connection_->backend->broadcast(tensors, options)] { work->wait(); };
}

Mesh make_mesh(const Site& site, int rank, int ranks, int shards, Seconds timeout) {
  const int replica = rank / shards;
  const int shard = rank % shards;
  return {{site, std::format("replica-{}", replica), shard, shards, timeout},
          {site, std::format("shard-{}", shard), replica, ranks / shards, timeout}};
}

}  // namespace cohort::comm
