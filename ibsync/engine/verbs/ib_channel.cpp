// Opening the device, and the data path. Joining a group is in ib_group.cpp.
#include "ib_channel.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "check.h"

namespace ibsync {
namespace {

constexpr uint32_t kGrhBytes = 40;  // Every receive starts with room for a routing header.
constexpr size_t kBatch = 64;
constexpr Nanoseconds kSendTimeout = 100 * kMillisecond;
constexpr Nanoseconds kShortestNap = 20'000, kLongestNap = 2 * kMillisecond;

}  // namespace

IBChannel::IBChannel(const Settings& settings) : settings_(settings) {
  context_.reset(open_device(settings.device));
  check(ibv_query_port(context_.get(), settings.port, &port_), "ibv_query_port");
  mtu_bytes_ = 128u << port_.active_mtu;
  slot_bytes_ = mtu_bytes_ + 64;  // The routing header, rounded up to a cache line.

  const uint32_t receive_slots = 2 * settings.receive_depth;
  const size_t page_bytes = sysconf(_SC_PAGESIZE);
  const size_t used_bytes = size_t{receive_slots + settings.send_depth} * slot_bytes_;
  const size_t bytes = (used_bytes + page_bytes - 1) / page_bytes * page_bytes;
  domain_.reset(check(ibv_alloc_pd(context_.get()), "ibv_alloc_pd"));
  memory_.reset(check(static_cast<uint8_t*>(std::aligned_alloc(page_bytes, bytes)), "malloc"));
  region_.reset(
      check(ibv_reg_mr(domain_.get(), memory_.get(), bytes, IBV_ACCESS_LOCAL_WRITE), "ibv_reg_mr"));
  events_.reset(check(ibv_create_comp_channel(context_.get()), "ibv_create_comp_channel"));
  fcntl(events_->fd, F_SETFL, O_NONBLOCK);
  // Each queue has room for every request that can be outstanding, so it cannot overrun.
  receives_.reset(ibv_create_cq(context_.get(), receive_slots, nullptr, events_.get(), 0));
  if (!receives_ && errno == EOPNOTSUPP) {  // Older EFA devices raise no completion events.
    events_.reset();
    receives_.reset(ibv_create_cq(context_.get(), receive_slots, nullptr, nullptr, 0));
  }
  check(receives_.get(), "ibv_create_cq");
  sends_.reset(check(ibv_create_cq(context_.get(), settings.send_depth, nullptr, nullptr, 0),
                     "ibv_create_cq"));
  ucast_ = create_queue_pair(settings.pkey_index, 0);
  free_send_slots_.resize(settings.send_depth);
  std::iota(free_send_slots_.begin(), free_send_slots_.end(), receive_slots);
}

IBChannel::~IBChannel() { leave_group(); }

IBChannel::QueuePair IBChannel::create_queue_pair(uint16_t pkey_index, uint32_t first_slot) {
  ibv_qp_init_attr wanted{};
  wanted.send_cq = sends_.get();
  wanted.recv_cq = receives_.get();
  wanted.cap = {settings_.send_depth, settings_.receive_depth, 1, 1, 0};
  wanted.qp_type = IBV_QPT_UD;
  QueuePair queue_pair(check(ibv_create_qp(domain_.get(), &wanted), "ibv_create_qp"));

  ibv_qp_attr attributes{};
  attributes.pkey_index = pkey_index;
  attributes.port_num = settings_.port;
  attributes.qkey = RDMA_UDP_QKEY;
  move_to(queue_pair.get(), IBV_QPS_INIT, attributes,
          IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY);
  std::vector<uint32_t> slots(settings_.receive_depth);
  std::iota(slots.begin(), slots.end(), first_slot);
  for (size_t done = 0; done < slots.size(); done += kBatch) {
    post_receives(queue_pair.get(),
                  std::span(slots).subspan(done, std::min(kBatch, slots.size() - done)));
  }
  move_to(queue_pair.get(), IBV_QPS_RTR, {}, 0);
  move_to(queue_pair.get(), IBV_QPS_RTS, {}, IBV_QP_SQ_PSN);
  return queue_pair;
}

void IBChannel::post_receives(ibv_qp* queue_pair, std::span<const uint32_t> slots) {
  if (slots.empty()) return;
  ibv_sge parts[kBatch];
  ibv_recv_wr requests[kBatch];
  for (size_t i = 0; i < slots.size(); ++i) {
    parts[i] = {uintptr_t(slot_memory(slots[i])), kGrhBytes + mtu_bytes_, region_->lkey};
    requests[i] = {slots[i], i + 1 < slots.size() ? &requests[i + 1] : nullptr, &parts[i], 1};
  }
  ibv_recv_wr* refused;
  check(ibv_post_recv(queue_pair, requests, &refused), "ibv_post_recv");
}

ibv_ah* IBChannel::address_handle(ibv_ah_attr attributes) {
  std::string key(reinterpret_cast<const char*>(attributes.grh.dgid.raw), sizeof(ibv_gid));
  key += std::to_string(attributes.dlid);
  AddressHandle& handle = handles_[key];
  if (!handle) handle.reset(ibv_create_ah(domain_.get(), &attributes));
  return handle.get();
}

void IBChannel::set_peer(int slot, const std::string& address) {
  Route route;
  if (address.size() != sizeof route) throw std::invalid_argument("not a verbs address");
  std::memcpy(&route, address.data(), sizeof route);
  const ibv_ah_attr attributes =
      settings_.route_to(route.gid, route.lid, route.global || port_.flags & IBV_QPF_GRH_REQUIRED);
  if (size_t(slot) >= peers_.size()) peers_.resize(slot + 1);
  // RoCE gives no handle if the peer does not answer ARP. It then stays silent, and is reported.
  peers_[slot] = {address_handle(attributes), route.qp_number, RDMA_UDP_QKEY};
}

void IBChannel::send(std::span<const Datagram> datagrams) {
  active_ = true;
  Nanoseconds give_up_ns = kNever;
  while (!datagrams.empty()) {
    if (free_send_slots_.size() < std::min(kBatch, datagrams.size())) reclaim_send_slots();
    if (!free_send_slots_.empty()) {
      datagrams = datagrams.subspan(post_sends(datagrams));
      give_up_ns = kNever;
      continue;
    }
    give_up_ns = std::min(give_up_ns, monotonic_ns() + kSendTimeout);
    if (monotonic_ns() >= give_up_ns) return;  // The link has stalled, and the rest are lost.
    sched_yield();
  }
}

// Posts one chain for one queue pair, and returns how many datagrams it has dealt with.
size_t IBChannel::post_sends(std::span<const Datagram> datagrams) {
  const bool multicast = datagrams[0].to == kEveryone;
  ibv_sge parts[kBatch];
  ibv_send_wr requests[kBatch];
  size_t taken = 0, count = 0;
  for (; taken < datagrams.size() && count < kBatch && !free_send_slots_.empty(); ++taken) {
    const Datagram& datagram = datagrams[taken];
    if ((datagram.to == kEveryone) != multicast) break;
    // Some devices report success for an oversized send, and send nothing.
    if (datagram.size() > mtu_bytes_) throw std::length_error("a datagram exceeds the RDMA MTU");
    const Destination& destination = multicast ? group_ : peers_.at(datagram.to);
    if (!destination.handle) continue;
    const uint32_t slot = free_send_slots_.back();
    free_send_slots_.pop_back();
    datagram.write(slot_memory(slot));
    parts[count] = {uintptr_t(slot_memory(slot)), uint32_t(datagram.size()), region_->lkey};
    ibv_send_wr& request = requests[count] = {};
    request.wr_id = slot;
    request.sg_list = &parts[count];
    request.num_sge = 1;
    request.opcode = IBV_WR_SEND;
    request.send_flags = IBV_SEND_SIGNALED;  // Devices differ in what unsignalled sends do.
    request.wr.ud = {destination.handle, destination.qp_number, destination.qkey};
    if (count++) requests[count - 2].next = &request;
  }
  ibv_send_wr* refused;
  if (count) {
    check(ibv_post_send(multicast ? mcast_.get() : ucast_.get(), requests, &refused),
          "ibv_post_send");
  }
  return taken;
}

void IBChannel::reclaim_send_slots() {
  ibv_wc completions[kBatch];
  const int count = ibv_poll_cq(sends_.get(), kBatch, completions);
  if (count < 0) throw std::runtime_error("ibv_poll_cq failed: the adapter is gone");
  for (const ibv_wc& completion : std::span(completions, count)) {
    free_send_slots_.push_back(completion.wr_id);
    if (completion.status == IBV_WC_SUCCESS || completion.status == IBV_WC_WR_FLUSH_ERR) continue;
    // A failed send halts its queue. That datagram is lost, and the queue can go on.
    move_to(completion.qp_num == ucast_->qp_num ? ucast_.get() : mcast_.get(), IBV_QPS_RTS, {}, 0);
  }
}

bool IBChannel::receive(Receiver& receiver) {
  ibv_wc completions[kBatch];
  const int count = ibv_poll_cq(receives_.get(), kBatch, completions);
  if (count < 0) throw std::runtime_error("ibv_poll_cq failed: the adapter is gone");
  uint32_t slots[2][kBatch];
  size_t used[2] = {0, 0};
  for (const ibv_wc& completion : std::span(completions, count)) {
    if (completion.status != IBV_WC_SUCCESS) {
      throw std::runtime_error(std::string("a receive failed: ") +
                               ibv_wc_status_str(completion.status));
    }
    const uint32_t slot = completion.wr_id;
    if (completion.byte_len > kGrhBytes) {
      receiver.deliver({slot_memory(slot) + kGrhBytes, completion.byte_len - kGrhBytes});
    }
    const bool multicast = slot >= settings_.receive_depth;
    slots[multicast][used[multicast]++] = slot;
  }
  post_receives(ucast_.get(), {slots[0], used[0]});
  post_receives(mcast_.get(), {slots[1], used[1]});
  active_ |= count > 0;
  return count > 0;
}

void IBChannel::wait(int doorbell_fd, Nanoseconds timeout_ns) {
  if (!events_) {
    // The longer it has been quiet, the less often it is worth looking.
    const Nanoseconds now_ns = monotonic_ns();
    if (std::exchange(active_, false)) active_ns_ = now_ns;
    const Nanoseconds nap_ns = std::clamp((now_ns - active_ns_) / 4, kShortestNap, kLongestNap);
    pollfd doorbell{doorbell_fd, POLLIN, 0};
    wait_for({&doorbell, 1}, std::min(timeout_ns, nap_ns));
    return;
  }
  if (!armed_) {
    // Only later completions raise an event, so the caller must look once more before sleeping.
    check(ibv_req_notify_cq(receives_.get(), 0), "ibv_req_notify_cq");
    armed_ = true;
    return;
  }
  pollfd fds[] = {{events_->fd, POLLIN, 0},
                  {group_id_ ? group_events_->fd : -1, POLLIN, 0},
                  {doorbell_fd, POLLIN, 0}};
  wait_for(fds, timeout_ns);
  ibv_cq* queue;
  void* unused;
  if (fds[0].revents && ibv_get_cq_event(events_.get(), &queue, &unused) == 0) {
    ibv_ack_cq_events(queue, 1);
    armed_ = false;
  }
  if (fds[1].revents) handle_group_event();
  if (monotonic_ns() >= rejoin_ns_) rejoin();
}

}  // namespace ibsync
