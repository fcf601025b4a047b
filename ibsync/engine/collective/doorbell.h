// Wakes a thread, at the cost of a system call only if it has said that it may be asleep.
#pragma once

#include <sys/eventfd.h>

#include <atomic>

#include "close_on_fork.h"
#include "link.h"

namespace ibsync::collective {

// Sequential consistency orders "I sleep" against "there is news" between the two sides.
inline void wake(std::atomic<uint32_t>& sleeping, int doorbell_fd) {
  if (sleeping.load() && sleeping.exchange(0)) eventfd_write(doorbell_fd, 1);
}

class Doorbell {
 public:
  void ring() { wake(sleeping_, fd_); }
  // The caller looks for news once more, and then sleeps on the descriptor.
  int arm() {
    sleeping_ = 1;
    return fd_;
  }
  void disarm() {
    sleeping_ = 0;
    eventfd_t rings;
    eventfd_read(fd_, &rings);
  }

 private:
  std::atomic<uint32_t> sleeping_ = 0;
  const Descriptor fd_{close_on_fork(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK))};
};

}  // namespace ibsync::collective
