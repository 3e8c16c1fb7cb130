// Gloo between copies on the host. A result reaches the device only when it is waited for.
#include "comm/nccl.h"

#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "base/environment.h"
#include "comm/gloo.h"
#include "stand_in/stand_in.h"

namespace cohort::stand_in {
namespace {

using Work = c10::intrusive_ptr<c10d::Work>;

at::Tensor host_copy(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.device() == kDevice, "NCCL takes no host tensor.");
  const Inside inside;
  return tensor.cpu();
}

class Delivery final : public c10d::Work {
 public:
  Delivery(stand_in::Work work, at::Tensor from, at::Tensor to)
      : work_(std::move(work)), from_(std::move(from)), to_(std::move(to)) {}

  bool wait(std::chrono::milliseconds timeout) override {
    work_->wait(timeout);
    const Inside inside;
    to_.copy_(from_);
    return true;
  }

 private:
  stand_in::Work work_;
  at::Tensor from_;
  at::Tensor to_;
};

class Nccl final : public c10d::Backend {
 public:
  explicit Nccl(c10::intrusive_ptr<c10d::Backend> gloo)
      : Backend(gloo->getRank(), gloo->getSize()), gloo_(std::move(gloo)) {}

  void setTimeout(std::chrono::milliseconds timeout) override { gloo_->setTimeout(timeout); }

  void abort() override {
    std::this_thread::sleep_for(std::chrono::seconds(setting("STAND_IN_ABORT_S", 0)));
  }

  Work broadcast(std::vector<at::Tensor>& tensors, const c10d::BroadcastOptions& options) override {
    std::vector host = {host_copy(tensors.at(0))};
    return c10::make_intrusive<Delivery>(gloo_->broadcast(host, options), host[0], tensors[0]);
  }

  Work allreduce(std::vector<at::Tensor>& tensors, const c10d::AllreduceOptions& options) override {
    std::vector host = {host_copy(tensors.at(0))};
    return c10::make_intrusive<Delivery>(gloo_->allreduce(host, options), host[0], tensors[0]);
  }

  Work _allgather_base(at::Tensor& output, at::Tensor& input,
                       const c10d::AllgatherOptions& options) override {
    at::Tensor result = host_copy(output);
    at::Tensor own = host_copy(input);
    return c10::make_intrusive<Delivery>(gloo_->_allgather_base(result, own, options), result,
                                         output);
  }

  Work _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                            const c10d::ReduceScatterOptions& options) override {
    at::Tensor result = host_copy(output);
    at::Tensor own = host_copy(input);
    return c10::make_intrusive<Delivery>(gloo_->_reduce_scatter_base(result, own, options), result,
                                         output);
  }

 private:
  c10::intrusive_ptr<c10d::Backend> gloo_;
};

}  // namespace
}  // namespace cohort::stand_in

namespace cohort::comm {

std::string nccl_version() { return "A stand-in for NCCL"; }

c10::intrusive_ptr<c10d::Backend> make_nccl(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                            int size, const NcclOptions& options) {
  const std::string own =
      environment_variable("NCCL_HOSTID") + std::to_string(stand_in::opened_gpu());
  store->set(c10::str("gpu-", rank), own);
  for (int other = 0; other < size; ++other) {
    TORCH_CHECK(other == rank || store->get_to_str(c10::str("gpu-", other)) != own,
                "NCCL refuses two ranks on one GPU.");
  }
  return c10::make_intrusive<stand_in::Nccl>(
      make_gloo(store, rank, size, "127.0.0.1", options.timeout));
}

}  // namespace cohort::comm
