// A link over a connected TCP socket, in the clear.
#pragma once

#include <memory>

#include "link.h"

namespace ibsync::collective {

class TcpLink final : public Link {
 public:
  explicit TcpLink(int fd);  // Takes the descriptor over.

  size_t send(Bytes head, Bytes body) override;
  Bytes peek(size_t wanted, size_t element_bytes) override;
  void consume(size_t bytes) override { start_ += bytes; }
  size_t read(std::span<uint8_t> target) override;
  pollfd arm(Direction direction) override;

 private:
  Descriptor socket_;
  std::unique_ptr<uint8_t[]> storage_;
  uint8_t* buffer_;
  size_t start_ = 0;  // buffer_[start_, end_) has come and has not been consumed.
  size_t end_ = 0;
};

}  // namespace ibsync::collective
