#include "comm/process_group.h"

#include <ATen/ops/cat.h>

#include <format>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/FileStore.hpp>

#include "comm/gloo.h"

namespace cohort::comm {

struct ProcessGroup::Connection {
  c10::intrusive_ptr<c10d::Backend> backend;
  Traffic traffic;
};

ProcessGroup::ProcessGroup(const std::filesystem::path& meeting_point, int rank, int size,
                           std::chrono::milliseconds timeout)
    : rank_(rank), size_(size) {
  if (size == 1) return;
  const auto store = c10::make_intrusive<c10d::FileStore>(meeting_point, size);
  store->setTimeout(timeout);
  connection_ = std::make_shared<Connection>(Connection{make_gloo(store, rank, size, timeout)});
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

Mesh make_mesh(const std::filesystem::path& folder, int rank, int ranks, int shards,
               std::chrono::milliseconds timeout) {
  const int replica = rank / shards;
  const int shard = rank % shards;
  return {{folder / std::format("replica-{}", replica), shard, shards, timeout},
          {folder / std::format("shard-{}", shard), replica, ranks / shards, timeout}};
}

}  // namespace cohort::comm
