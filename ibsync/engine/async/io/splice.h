// Passes the bytes of two TCP connections on to each other. It has threads of its own, so a rank
// that holds the GIL does not cut off the ranks that it relays for.
#pragma once

#include <fcntl.h>
#include <signal.h>
#include <sys/socket.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <thread>
#include <vector>

namespace ibsync {

class Splice {
 public:
  // Takes the descriptors over.
  Splice(int first_fd, int second_fd) : fds_{first_fd, second_fd} {
    for (const int fd : fds_) fcntl(fd, F_SETFL, 0);
    for (const int way : {0, 1}) threads_[way] = std::thread(&Splice::pass, this, way);
  }

  ~Splice() {
    for (const int fd : fds_) shutdown(fd, SHUT_RDWR);
    for (std::thread& thread : threads_) thread.join();
    for (const int fd : fds_) close(fd);
  }

  bool has_ended() const { return ways_ended_ == 2; }

 private:
  void pass(int way) {
    pthread_setname_np(pthread_self(), "ibsync-splice");
    sigset_t signals;
    sigfillset(&signals);
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);
    std::vector<char> buffer(128 << 10);
    for (ssize_t start = 0, end = 0;;) {
      const bool reads = start == end;
      const ssize_t count = reads ? recv(fds_[way], buffer.data(), buffer.size(), 0)
                                  : send(fds_[1 - way], &buffer[start], end - start, MSG_NOSIGNAL);
      if (count < 0 && errno == EINTR) continue;
      if (count <= 0) break;
      if (reads) end = count;
      start = reads ? 0 : start + count;
    }
    shutdown(fds_[1 - way], SHUT_WR);
    ++ways_ended_;
  }

  const int fds_[2];
  std::atomic<int> ways_ended_ = 0;
  std::thread threads_[2];
};

}  // namespace ibsync
