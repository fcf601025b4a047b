// A link over a connected TCP socket, in sealed records. Each follows its 32-bit size.
#pragma once

#include <memory>

#include "link.h"

namespace ibsync::collective {

class SealedTcpLink final : public Link {
 public:
  SealedTcpLink(int fd, std::shared_ptr<Records> records);  // Takes the descriptor over.

  // A record counts as taken once the socket has all of it. Until then the caller offers the same
  // bytes again, so nothing is left here when its call ends.
  size_t send(Bytes head, Bytes body) override;
  Bytes peek(size_t wanted, size_t element_bytes) override;
  void consume(size_t bytes) override { unread_ = unread_.subspan(bytes); }
  size_t read(std::span<uint8_t> target) override;
  pollfd arm(Direction direction) override;

 private:
  Bytes next_record();  // Empty until a whole one has come.
  size_t open(uint8_t* out, Bytes record);

  Descriptor socket_;
  const std::shared_ptr<Records> records_;
  std::unique_ptr<uint8_t[]> outgoing_, incoming_, opened_;
  Bytes unsent_;          // Of `outgoing_`.
  size_t taken_ = 0;      // The caller's bytes in it.
  size_t received_ = 0;   // Bytes in `incoming_`, which starts with a record's size.
  Bytes unread_;          // Of `opened_`.
};

}  // namespace ibsync::collective
