// Starts a thread that leaves all signals to Python's.
#pragma once

#include <pthread.h>
#include <signal.h>

#include <thread>

namespace ibsync::collective {

template <class Work>
std::thread start_helper_thread(const char* name, Work work) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  std::thread thread(work);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  pthread_setname_np(thread.native_handle(), name);
  return thread;
}

}  // namespace ibsync::collective
