#include "address_handles.h"

#include <arpa/inet.h>

namespace ibsync {
namespace {

constexpr int kMaxAttempts = 16;
constexpr Nanoseconds kShortestPause = 20 * kMillisecond, kLongestPause = kSecond;

std::string name_of(const ibv_ah_attr& route) {
  if (!route.is_global) return "LID " + std::to_string(route.dlid);
  char text[INET6_ADDRSTRLEN];
  return inet_ntop(AF_INET6, route.grh.dgid.raw, text, sizeof text);
}

}  // namespace

AddressHandles::Handle& AddressHandles::find(const ibv_ah_attr& route) {
  const auto& gid = route.grh.dgid.global;
  const auto [entry, is_new] = handles_.try_emplace(
      Key(gid.subnet_prefix, gid.interface_id, route.dlid, route.sl, route.static_rate));
  Handle& handle = entry->second;
  handle.route_ = route;
  if (is_new) settle(handle, make(domain_, route));
  return handle;
}

void AddressHandles::retry(Nanoseconds now_ns) {
  for (auto& [key, handle] : handles_) {
    if (handle.attempt_.valid()) {
      if (handle.attempt_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) continue;
      --attempts_;
      settle(handle, handle.attempt_.get());
    } else if (handle.is_wanted_ && now_ns >= handle.retry_ns_ && attempts_ < kMaxAttempts) {
      handle.attempt_ = std::async(std::launch::async, make, domain_, handle.route_);
      ++attempts_;
    }
  }
}

void AddressHandles::renew(uint8_t gid_index) {
  for (auto& [key, handle] : handles_) {
    handle.attempt_ = {};  // Waits for it.
    handle.made_ = {};
    handle.route_.grh.sgid_index = gid_index;
    handle.pause_ns_ = handle.retry_ns_ = 0;
  }
  attempts_ = 0;
}

AddressHandles::Handle::Attempt AddressHandles::make(ibv_pd* domain, ibv_ah_attr route) {
  errno = 0;
  Handle::Attempt attempt;
  attempt.handle.reset(ibv_create_ah(domain, &route));
  if (!attempt.handle) attempt.error = errno ? errno : EIO;
  return attempt;
}

void AddressHandles::settle(Handle& handle, Handle::Attempt attempt) {
  if (attempt.error) {
    incidents_.count("route_failures");
    handle.pause_ns_ = std::clamp(2 * handle.pause_ns_, kShortestPause, kLongestPause);
    handle.retry_ns_ = monotonic_ns() + handle.pause_ns_;
  }
  if (attempt.error != handle.made_.error) {
    const std::string name = name_of(handle.route_);
    const std::string cause = std::generic_category().message(attempt.error);
    incidents_.tell(attempt.error ? "has no route to " + name + " (ibv_create_ah: " + cause + ")"
                                  : "has found a route to " + name);
  }
  handle.made_ = std::move(attempt);
  handle.is_wanted_ = false;
}

}  // namespace ibsync
