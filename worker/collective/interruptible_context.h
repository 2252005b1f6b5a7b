#pragma once

#include <gloo/transport/context.h>

#include <chrono>
#include <memory>
#include <mutex>
#include <set>
#include <string>

namespace rollcall {

// Gloo cannot cancel an algorithm, and a failed pair does not wake a transfer that is under way.
// This context hands the algorithms buffers whose waits can be made to throw.
class InterruptibleContext : public gloo::transport::Context {
 public:
  using UnboundBuffer = gloo::transport::UnboundBuffer;
  using milliseconds = std::chrono::milliseconds;

  explicit InterruptibleContext(std::shared_ptr<gloo::transport::Context> inner)
      : Context(inner->rank, inner->size), inner_(std::move(inner)) {}

  std::unique_ptr<gloo::transport::Pair>& getPair(int peer) override {
    return inner_->getPair(peer);
  }

  std::unique_ptr<gloo::transport::Pair>& createPair(int peer) override {
    const std::lock_guard lock(mutex_);
    if (!reason_.empty()) throw std::runtime_error(reason_);
    return inner_->createPair(peer);
  }

  std::unique_ptr<UnboundBuffer> createUnboundBuffer(void* data, size_t bytes) override {
    return std::make_unique<Transfer>(*this, inner_->createUnboundBuffer(data, bytes));
  }

  // Wakes every wait on a buffer, and leaves the connections open.
  void Interrupt(const std::string& reason) {
    const std::lock_guard lock(mutex_);
    if (reason_.empty()) reason_ = reason;
    for (UnboundBuffer* buffer : live_) {
      buffer->abortWaitRecv();
      buffer->abortWaitSend();
    }
  }

  // A wait that times out fails every pair, which is the only way to wake one that is connecting.
  void FailPairs() {
    const std::lock_guard lock(mutex_);
    try {
      inner_->createUnboundBuffer(nullptr, 0)->waitRecv(milliseconds(1));
    } catch (const std::exception&) {
    }
  }

 private:
  static constexpr milliseconds kForever = std::chrono::hours(24 * 365);

  class Transfer : public UnboundBuffer {
   public:
    Transfer(InterruptibleContext& context, std::unique_ptr<UnboundBuffer> inner)
        : UnboundBuffer(inner->ptr, inner->size), context_(context), inner_(std::move(inner)) {
      const std::lock_guard lock(context_.mutex_);
      if (!context_.reason_.empty()) throw std::runtime_error(context_.reason_);
      context_.live_.insert(inner_.get());
    }
    ~Transfer() override {
      const std::lock_guard lock(context_.mutex_);
      context_.live_.erase(inner_.get());
    }

    bool waitRecv(int* peer, milliseconds /*timeout*/) override {
      return Require(inner_->waitRecv(peer, kForever));
    }
    bool waitSend(int* peer, milliseconds /*timeout*/) override {
      return Require(inner_->waitSend(peer, kForever));
    }
    void abortWaitRecv() override { inner_->abortWaitRecv(); }
    void abortWaitSend() override { inner_->abortWaitSend(); }
    void send(int peer, uint64_t slot, size_t offset, size_t bytes) override {
      inner_->send(peer, slot, offset, bytes);
    }
    void recv(int peer, uint64_t slot, size_t offset, size_t bytes) override {
      inner_->recv(peer, slot, offset, bytes);
    }
    void recv(std::vector<int> peers, uint64_t slot, size_t offset, size_t bytes) override {
      inner_->recv(std::move(peers), slot, offset, bytes);
    }

   private:
    bool Require(bool completed) {
      if (completed) return true;
      const std::lock_guard lock(context_.mutex_);
      throw std::runtime_error(context_.reason_);
    }

    InterruptibleContext& context_;
    std::unique_ptr<UnboundBuffer> inner_;
  };

  const std::shared_ptr<gloo::transport::Context> inner_;
  std::mutex mutex_;
  // Empty until the first interruption.
  std::string reason_;
  std::set<UnboundBuffer*> live_;
};

}  // namespace rollcall
