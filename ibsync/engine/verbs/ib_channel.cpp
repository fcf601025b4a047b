// Opening the device, and the data path. ib_group.cpp joins a group, and ib_upkeep.cpp repairs.
#include "ib_channel.h"

#include <fcntl.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <utility>

#include "check.h"

namespace ibsync {
namespace {

constexpr uint32_t kBatch = DatagramQueue::kBatch;
constexpr Nanoseconds kSendTimeout = 100 * kMillisecond;
constexpr Nanoseconds kShortestNap = 20'000, kLongestNap = 2 * kMillisecond;

std::span<ibv_wc> poll(ibv_cq* queue, std::span<ibv_wc> room) {
  const int count = ibv_poll_cq(queue, room.size(), room.data());
  if (count < 0) throw std::runtime_error("ibv_poll_cq failed: the adapter is gone");
  return room.first(count);
}

}  // namespace

IBChannel::IBChannel(const Settings& settings) : settings_(settings) {
  context_.reset(open_device(settings.device));
  fcntl(context_->async_fd, F_SETFL, O_NONBLOCK);
  check(ibv_query_port(context_.get(), settings.port, &port_), "ibv_query_port");
  if (ibv_gid_entry entry;
      port_.link_layer == IBV_LINK_LAYER_ETHERNET &&
      ibv_query_gid_ex(context_.get(), settings.port, settings.gid_index, &entry, 0) == 0) {
    own_gid_ = entry;
  }
  domain_.reset(check(ibv_alloc_pd(context_.get()), "ibv_alloc_pd"));
  handles_.emplace(domain_.get(), incidents_);
  shape_.domain = domain_.get();
  shape_.port = settings.port;
  shape_.mtu_bytes = 128u << port_.active_mtu;
  shape_.receive_depth = settings.receive_depth;
  shape_.send_depth = settings.send_depth;
  shape_.signals_all = settings.signals_all;

  // Fresh pages, which the registration is the first to touch.
  const size_t bytes = 2 * shape_.memory_bytes();
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  check(start == MAP_FAILED ? errno : 0, "mmap");
  memory_ = {static_cast<uint8_t*>(start), {bytes}};
  region_.reset(register_memory(domain_.get(), start, bytes, IBV_ACCESS_LOCAL_WRITE));
  shape_.memory_key = region_->lkey;

  events_.reset(check(ibv_create_comp_channel(context_.get()), "ibv_create_comp_channel"));
  fcntl(events_->fd, F_SETFL, O_NONBLOCK);
  // Each has room for all that can be outstanding, and for what a restart leaves behind in it.
  const int receive_slots = 4 * settings.receive_depth, send_slots = 4 * settings.send_depth;
  receives_.reset(ibv_create_cq(context_.get(), receive_slots, nullptr, events_.get(), 0));
  if (!receives_ && errno == EOPNOTSUPP) {  // Older EFA devices raise no completion events.
    events_.reset();
    receives_.reset(ibv_create_cq(context_.get(), receive_slots, nullptr, nullptr, 0));
  }
  shape_.receives = check(receives_.get(), "ibv_create_cq");
  sends_.reset(ibv_create_cq(context_.get(), send_slots, nullptr, nullptr, 0));
  shape_.sends = check(sends_.get(), "ibv_create_cq");
  open_queue(kUcast, settings.pkey_index);
}

IBChannel::~IBChannel() { leave_group(); }

void IBChannel::open_queue(int index, uint16_t pkey_index) {
  uint8_t* rings = memory_.get() + index * shape_.memory_bytes();
  queues_[index].emplace(shape_, rings, index, pkey_index, incidents_);
}

void IBChannel::set_peer(int slot, const std::string& address) {
  Route given;
  if (address.size() != sizeof given) throw std::invalid_argument("not a verbs address");
  std::memcpy(&given, address.data(), sizeof given);
  if (size_t(slot) >= peers_.size()) peers_.resize(slot + 1);
  Peer& peer = peers_[slot];
  if (peer.destination.handle && !std::memcmp(&peer.given, &given, sizeof given)) return;
  peer.given = given;
  route(peer, given.lid);
}

void IBChannel::route(Peer& peer, uint16_t lid) {
  const bool is_global = peer.given.global || port_.flags & IBV_QPF_GRH_REQUIRED;
  auto& handle = handles_->find(settings_.route_to(peer.given.gid, lid, is_global));
  peer.lid = lid;
  peer.destination = {&handle, peer.given.qp_number, RDMA_UDP_QKEY};
}

// A subnet manager may give a peer another LID. From another subnet, the LID is a router's.
void IBChannel::confirm_sender(int slot) {
  if (!is_infiniband() || size_t(slot) >= peers_.size()) return;
  Peer& peer = peers_[slot];
  if (peer.destination.handle && !peer.given.global && sender_lid_ && sender_lid_ != peer.lid) {
    route(peer, sender_lid_);
  }
}

void IBChannel::send(std::span<const Datagram> datagrams) {
  keep_up();
  active_ = true;
  if (!is_up_) return;
  for (const Datagram& datagram : datagrams) {
    const bool multicast = datagram.to == kEveryone;
    const Destination& to = multicast ? group_ : peers_.at(datagram.to).destination;
    ibv_ah* handle = to.handle ? to.handle->use() : nullptr;
    if (!handle) continue;
    DatagramQueue& queue = *queues_[multicast];
    if (queue.is_full() && !make_room(queue)) continue;
    if (!queue.is_halted()) queue.add_send(datagram, handle, to.qp_number, to.qkey);
  }
  for (auto& queue : queues_) {
    if (queue) queue->post_sends();
  }
}

// Waits for the adapter, unless an earlier wait has been in vain. Returns whether there is room.
bool IBChannel::make_room(DatagramQueue& queue) {
  queue.post_sends();
  const Nanoseconds give_up_ns = is_stalled_ ? 0 : monotonic_ns() + kSendTimeout;
  while (poll_sends(), queue.is_full()) {
    if (queue.is_halted() || monotonic_ns() >= give_up_ns) {
      if (!std::exchange(is_stalled_, true)) incidents_.count("send_stalls");
      queue.suspect();
      return false;
    }
    sched_yield();
  }
  return true;
}

int IBChannel::poll_sends() {
  ibv_wc room[kBatch];
  const auto completions = poll(sends_.get(), room);
  for (const ibv_wc& each : completions) {
    if (auto& queue = queues_[DatagramQueue::index_of(each)]) queue->complete_send(each);
  }
  if (!completions.empty()) is_stalled_ = false;
  return completions.size();
}

bool IBChannel::receive(Receiver& receiver) {
  ibv_wc room[kBatch];
  const auto completions = poll(receives_.get(), room);
  for (const ibv_wc& each : completions) {
    auto& queue = queues_[DatagramQueue::index_of(each)];
    const Bytes datagram = queue ? queue->complete_receive(each) : Bytes();
    sender_lid_ = each.slid;
    if (!datagram.empty()) receiver.deliver(datagram);
  }
  for (auto& queue : queues_) {
    if (queue) queue->post_receives();
  }
  keep_up();
  active_ |= !completions.empty();
  return !completions.empty();
}

void IBChannel::wait(int doorbell_fd, Nanoseconds timeout_ns) {
  if (!events_) {
    // The longer it has been quiet, the less often it is worth looking.
    const Nanoseconds now_ns = monotonic_ns();
    if (std::exchange(active_, false)) active_ns_ = now_ns;
    const Nanoseconds nap_ns = std::clamp((now_ns - active_ns_) / 4, kShortestNap, kLongestNap);
    timeout_ns = std::min(timeout_ns, nap_ns);
  } else if (!armed_) {
    // Only later completions raise an event, so the caller must look once more before sleeping.
    check(ibv_req_notify_cq(receives_.get(), 0), "ibv_req_notify_cq");
    armed_ = true;
    return;
  }
  pollfd fds[] = {{events_ ? events_->fd : -1, POLLIN, 0},
                  {context_->async_fd, POLLIN, 0},
                  {group_id_ ? group_events_->fd : -1, POLLIN, 0},
                  {doorbell_fd, POLLIN, 0}};
  wait_for(fds, timeout_ns);
  ibv_cq* queue;
  void* unused;
  if (fds[0].revents && ibv_get_cq_event(events_.get(), &queue, &unused) == 0) {
    ibv_ack_cq_events(queue, 1);
    armed_ = false;
  }
  if (fds[1].revents || fds[2].revents) upkeep_ns_ = 0;
}

}  // namespace ibsync
