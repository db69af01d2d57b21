#include "ttrace/copy_queue.h"

#include <ATen/ops/empty.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace ttrace {

void CopyQueue::start(Copy& copy) {
  const c10::Device device = copy.sources.front().device();
  if (!device.is_cuda()) {
    for (const at::Tensor& source : copy.sources) copy.on_host.push_back(source.cpu());
    return;
  }
  const c10::impl::VirtualGuardImpl streams(device.type());
  const c10::Stream side = streams.getStreamFromGlobalPool(device);
  c10::Event made(device.type());
  made.record(streams.getStream(device));
  made.block(side);
  const c10::StreamGuard on_side_stream(side);
  for (const at::Tensor& source : copy.sources) {
    const auto pinned = source.options().device(at::kCPU).pinned_memory(true);
    copy.on_host.push_back(at::empty(source.sizes(), pinned).copy_(source, /*non_blocking=*/true));
  }
  copy.done.emplace(device.type()).record(side);
}

void CopyQueue::push(std::vector<at::Tensor> tensors, Deliver deliver_to) {
  Copy copy{.sources = std::move(tensors), .deliver = std::move(deliver_to)};
  for (const at::Tensor& source : copy.sources)
    copy.bytes += static_cast<std::int64_t>(source.nbytes());
  if (!copy.sources.empty()) start(copy);
  const std::scoped_lock lock(mutex_);
  bytes_ += copy.bytes;
  copies_.push_back(std::move(copy));
  deliver(kMaxBytes);
}

void CopyQueue::flush() {
  const std::scoped_lock lock(mutex_);
  deliver(-1);
}

void CopyQueue::clear() {
  const std::scoped_lock lock(mutex_);
  for (Copy& copy : copies_) copy.deliver = [](auto) {};
  deliver(-1);
}

bool CopyQueue::empty() {
  const std::scoped_lock lock(mutex_);
  return copies_.empty();
}

void CopyQueue::deliver(std::int64_t max_bytes) {
  while (!copies_.empty()) {
    const auto& done = copies_.front().done;
    if (done && bytes_ <= max_bytes && !done->query()) return;
    const Copy copy = std::move(copies_.front());
    copies_.pop_front();
    bytes_ -= copy.bytes;
    if (copy.done) copy.done->synchronize();
    copy.deliver(copy.on_host);
  }
}

}  // namespace ttrace
