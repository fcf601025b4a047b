// Marks a descriptor as one that a forked child must not hold. ibsync/forks.py explains the mark
// and acts on it. Open and mark with the GIL held, so that Python cannot fork between the two.
#pragma once

#include <fcntl.h>
#include <signal.h>

namespace ibsync {

// Returns `fd`, which may be the -1 of a failed call.
inline int close_on_fork(int fd) {
  if (fd >= 0) fcntl(fd, F_SETSIG, SIGCONT);
  return fd;
}

}  // namespace ibsync
