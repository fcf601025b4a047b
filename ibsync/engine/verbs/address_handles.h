// A channel's address handles, one for each port or group that it sends to.
//
// On RoCE, making one resolves the peer's address, and fails after a second if ARP gets no answer.
// Such a handle is tried again for as long as it is wanted, on a thread, so that the traffic to
// other peers goes on.
#pragma once

#include <future>
#include <map>
#include <tuple>

#include "channel.h"
#include "device.h"
#include "incidents.h"

namespace ibsync {

class AddressHandles {
 public:
  class Handle {
   public:
    // Null while there is none, which has it tried again.
    ibv_ah* use() {
      is_wanted_ = !made_.handle;
      return made_.handle.get();
    }
    int error() const { return made_.error; }

   private:
    friend class AddressHandles;

    struct Attempt {
      Owned<ibv_ah, ibv_destroy_ah> handle;
      int error = 0;
    };

    ibv_ah_attr route_{};
    Attempt made_;
    std::future<Attempt> attempt_;
    bool is_wanted_ = false;
    Nanoseconds pause_ns_ = 0;
    Nanoseconds retry_ns_ = 0;
  };

  AddressHandles(ibv_pd* domain, Incidents& incidents) : domain_(domain), incidents_(incidents) {}

  // Blocks for a new route's first attempt. The result lasts as long as this object.
  Handle& find(const ibv_ah_attr& route);
  // Takes the attempts that have ended, and starts those that are due.
  void retry(Nanoseconds now_ns);
  // Has each made anew when it is next wanted. No send that names one may be under way.
  void renew(uint8_t gid_index);

 private:
  using Key = std::tuple<uint64_t, uint64_t, uint16_t, uint8_t, uint8_t>;

  static Handle::Attempt make(ibv_pd* domain, ibv_ah_attr route);
  void settle(Handle& handle, Handle::Attempt attempt);

  ibv_pd* const domain_;
  Incidents& incidents_;
  std::map<Key, Handle> handles_;
  int attempts_ = 0;  // Under way.
};

}  // namespace ibsync
