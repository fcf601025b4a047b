// Keeps a channel working: reads the adapter's events, follows the port, and repairs the queues.
#include <cstring>
#include <stdexcept>
#include <utility>

#include "ib_channel.h"

namespace ibsync {
namespace {

constexpr Nanoseconds kUpkeepInterval = 10 * kMillisecond;
constexpr Nanoseconds kDownInterval = 250 * kMillisecond;  // No event may say that it is up again.

// The kernel answers so for a device that has been reset or removed.
bool means_gone(int error) { return error == EIO || error == ENODEV; }

}  // namespace

// It runs between batches and not only in `wait`, since a busy engine never waits.
void IBChannel::keep_up() {
  const Nanoseconds now_ns = monotonic_ns();
  if (now_ns < upkeep_ns_) return;
  upkeep_ns_ = now_ns + kUpkeepInterval;
  while (poll_sends() == DatagramQueue::kBatch) continue;  // A failed send shows only there.
  try {
    read_events();
    if (group_id_) handle_group_event();
    if (now_ns >= follow_port_ns_) follow_port();
    if (!is_up_) return;
    for (auto& queue : queues_) {
      if (queue) queue->repair();
    }
    handles_->retry(now_ns);
    if (group_id_ && now_ns >= rejoin_ns_) rejoin();
  } catch (const std::system_error& error) {
    if (means_gone(error.code().value())) throw;
    incidents_.tell(std::string("cannot be repaired yet (") + error.what() + ")");
    upkeep_ns_ = now_ns + kDownInterval;
  }
}

void IBChannel::read_events() {
  ibv_async_event event;
  while (errno = 0, ibv_get_async_event(context_.get(), &event) == 0) {
    ibv_ack_async_event(&event);
    switch (event.event_type) {
      case IBV_EVENT_DEVICE_FATAL:
      case IBV_EVENT_CQ_ERR:
        throw std::runtime_error(std::string("the adapter reports \"") +
                                 ibv_event_type_str(event.event_type) + '"');
      case IBV_EVENT_QP_FATAL:
      case IBV_EVENT_QP_REQ_ERR:
      case IBV_EVENT_QP_ACCESS_ERR:
        for (auto& queue : queues_) {
          if (queue) queue->suspect();
        }
        break;
      case IBV_EVENT_PORT_ACTIVE:
      case IBV_EVENT_LID_CHANGE:
      case IBV_EVENT_SM_CHANGE:
      case IBV_EVENT_CLIENT_REREGISTER:
        // The subnet manager, or the switch, may have forgotten the group.
        if (event.element.port_num == settings_.port) rejoin_ns_ = 0;
        [[fallthrough]];
      case IBV_EVENT_PORT_ERR:
      case IBV_EVENT_GID_CHANGE:
      case IBV_EVENT_PKEY_CHANGE:
        if (event.element.port_num == settings_.port) follow_port_ns_ = 0;
        break;
      default:
        break;
    }
  }
  if (means_gone(errno)) check(errno, "ibv_get_async_event");
}

void IBChannel::follow_port() {
  const uint16_t old_lid = port_.lid;
  check(ibv_query_port(context_.get(), settings_.port, &port_), "ibv_query_port");
  if (is_infiniband() && port_.lid && port_.lid != old_lid) {
    incidents_.tell("now has LID " + std::to_string(port_.lid));
  }
  // An interface that goes down loses its GIDs. They may come back at other places in the table.
  const std::optional<uint8_t> gid_index = find_own_gid();
  has_lost_gid_ |= gid_index != settings_.gid_index;
  const bool is_active = port_.state == IBV_PORT_ACTIVE, is_up = is_active && gid_index;
  if (std::exchange(is_up_, is_up) != is_up) {
    if (!is_up) incidents_.count("port_downs");
    incidents_.tell(is_up ? "is up again" : is_active ? "has lost its IP address" : "is down");
    rejoin_ns_ = 0;
  }
  if (is_up) {
    for (auto& queue : queues_) {
      if (!queue) continue;
      queue->follow_partition();
      queue->suspect();
      if (has_lost_gid_) queue->restart();
    }
    if (std::exchange(has_lost_gid_, false)) {
      settings_.gid_index = *gid_index;
      handles_->renew(*gid_index);
      rejoin_ns_ = 0;
    }
  }
  follow_port_ns_ = is_up ? kNever : monotonic_ns() + kDownInterval;
}

std::optional<uint8_t> IBChannel::find_own_gid() const {
  const auto is_own = [this](uint32_t index) {
    ibv_gid_entry entry;
    return ibv_query_gid_ex(context_.get(), settings_.port, index, &entry, 0) == 0 &&
           entry.gid_type == own_gid_->gid_type &&
           !std::memcmp(&entry.gid, &own_gid_->gid, sizeof entry.gid);
  };
  if (!own_gid_ || is_own(settings_.gid_index)) return settings_.gid_index;
  for (int index = 0; index < std::min(port_.gid_tbl_len, 256); ++index) {
    if (is_own(index)) return index;
  }
  return std::nullopt;
}

}  // namespace ibsync
