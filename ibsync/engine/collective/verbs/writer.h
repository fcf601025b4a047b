// Measures bare RDMA writes, as ib_write_bw does. The other end only has to exist.
#pragma once

#include <utility>
#include <vector>

#include "channel.h"
#include "connection.h"

namespace ibsync::collective {

class Writer {
 public:
  Writer(std::shared_ptr<Port> port, size_t largest_bytes, uint32_t depth)
      : connection(std::move(port), largest_bytes, depth), depth_(depth) {}

  // Returns when each message was posted, and when it was completed.
  auto send(size_t message_bytes, size_t messages) {
    std::vector<Nanoseconds> posted, completed;
    std::vector<ibv_wc> room(depth_);
    posted.reserve(messages);
    completed.reserve(messages);
    while (completed.size() < messages) {
      while (posted.size() < std::min(messages, completed.size() + depth_)) {
        posted.push_back(monotonic_ns());
        connection.write(0, 0, 0, message_bytes, std::nullopt);
      }
      if (const size_t count = connection.poll(room).size()) {
        completed.resize(completed.size() + count, monotonic_ns());
      }
    }
    return std::pair(posted, completed);
  }

  Connection connection;

 private:
  const uint32_t depth_;
};

}  // namespace ibsync::collective
