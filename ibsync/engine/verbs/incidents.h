// What has gone wrong on a channel that goes on: counts, and lines for the log. Safe on any thread.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

namespace ibsync {

class Incidents {
 public:
  void count(const char* name) {
    const std::lock_guard lock(mutex_);
    ++counts_[name];
  }

  // A line is left out if it repeats the last, or if too many are waiting.
  void tell(std::string line) {
    const std::lock_guard lock(mutex_);
    if (line == last_line_ || lines_.size() == kMaxLines) return;
    lines_.push_back(last_line_ = std::move(line));
  }

  std::map<std::string, uint64_t> counts() const {
    const std::lock_guard lock(mutex_);
    return counts_;
  }

  std::vector<std::string> take_lines() {
    const std::lock_guard lock(mutex_);
    return std::exchange(lines_, {});
  }

 private:
  static constexpr size_t kMaxLines = 16;

  mutable std::mutex mutex_;
  std::map<std::string, uint64_t> counts_;
  std::vector<std::string> lines_;
  std::string last_line_;
};

}  // namespace ibsync
