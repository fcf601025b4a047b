// The thread that drives one protocol core over one channel, and sleeps when there is no work.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <thread>

#include "async/protocol/core.h"

namespace ibsync {

class Engine : Receiver {
 public:
  Engine(std::shared_ptr<Buffer> buffer, uint32_t rail, Identity identity,
         std::shared_ptr<Channel> channel);
  ~Engine() override { stop(); }

  void begin_epoch(const Epoch& epoch, const std::map<int, std::string>& addresses);
  void retire();
  void mark_positions();
  // Stands still while `work` runs, which lets a benchmark time a cycle without the merge.
  void stand_still(const std::function<void()>& work);
  // Throws what ended the thread, if anything did.
  Status status();
  void stop();

 private:
  class Pause;

  void deliver(Bytes datagram) override;
  void run();
  Nanoseconds work();

  std::shared_ptr<Buffer> buffer_;
  int doorbell_fd_;
  Core core_;
  std::shared_ptr<Channel> channel_;
  Nanoseconds now_ns_ = 0;

  std::mutex mutex_;      // Guards all but the sleeping.
  std::mutex turnstile_;  // Keeps a busy thread from taking the mutex back before a caller can.
  // Addresses for the thread to give the channel, which no other thread touches.
  std::map<int, std::string> new_addresses_;
  std::string failure_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace ibsync
