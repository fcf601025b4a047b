// What collectives need from a network: a reliable, ordered stream of bytes each way between two
// ranks. No call blocks. A link throws only if it can never work again.
#pragma once

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <utility>

#include "channel.h"
#include "records.h"

namespace ibsync::collective {

enum class Direction { kSend, kReceive };

class Link {
 public:
  virtual ~Link() = default;
  // Precedes the bytes of each call that uses the link.
  virtual void begin_call() {}
  // Takes what it can of `head` followed by `body`, and returns how many bytes that was.
  virtual size_t send(Bytes head, Bytes body) = 0;
  // The next bytes, in the link's own memory: whole elements, and `wanted` at most.
  virtual Bytes peek(size_t wanted, size_t element_bytes) = 0;
  virtual void consume(size_t bytes) = 0;
  virtual size_t read(std::span<uint8_t> target) {
    const Bytes got = peek(target.size(), 1);
    if (got.empty()) return 0;
    std::memcpy(target.data(), got.data(), got.size());
    consume(got.size());
    return got.size();
  }
  // Asks to be woken through the returned descriptor. What happened before this call may wake
  // nobody, so the caller tries once more before it sleeps.
  virtual pollfd arm(Direction direction) = 0;
  virtual void disarm() {}
  // Whether all that was sent would still arrive if this process ended now.
  virtual bool drained() { return true; }
};

// A link that moves its bytes through a ring of equal slots. Heads and slots are multiples of a
// cache line, so no element is ever cut in two.
class SlotLink : public Link {
 public:
  // Makes each slot a sealed record. Call it at both ends, before any byte is sent.
  void seal_with(std::shared_ptr<Records> records) {
    records_ = std::move(records);
    opened_.resize(slot_bytes_);
  }

  size_t send(Bytes head, Bytes body) final {
    uint8_t* slot = free_slot();
    if (!slot) return 0;
    body = body.first(std::min(body.size(), slot_bytes_ - (records_ ? kTagRoom : 0) - head.size()));
    if (records_) {
      records_->seal(slot, head, body);
    } else {
      std::ranges::copy(body, std::ranges::copy(head, slot).out);
    }
    publish(head.size() + body.size() + (records_ ? kTagBytes : 0));
    return head.size() + body.size();
  }

  Bytes peek(size_t wanted, size_t) final {
    if (unread_.empty()) {
      unread_ = full_slot();
      if (records_ && !unread_.empty()) {
        const Bytes record = std::exchange(unread_, {});
        unread_ = {opened_.data(), records_->open(opened_.data(), record)};
      }
    }
    return unread_.first(std::min(wanted, unread_.size()));
  }

  void consume(size_t bytes) final {
    unread_ = unread_.subspan(bytes);
    if (unread_.empty()) release();
  }

 protected:
  explicit SlotLink(size_t slot_bytes) : slot_bytes_(slot_bytes) {}
  virtual uint8_t* free_slot() = 0;  // Null if there is none.
  virtual void publish(size_t bytes) = 0;
  virtual Bytes full_slot() = 0;  // Empty if there is none.
  virtual void release() = 0;

  const size_t slot_bytes_;

 private:
  friend class StripedLink;

  static constexpr size_t kTagRoom = 64;

  std::shared_ptr<Records> records_;
  std::vector<uint8_t> opened_;
  Bytes unread_;
};

class Descriptor {
 public:
  explicit Descriptor(int fd = -1) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor() {
    if (fd_ >= 0) ::close(fd_);
  }
  operator int() const { return fd_; }

 private:
  int fd_;
};

}  // namespace ibsync::collective
