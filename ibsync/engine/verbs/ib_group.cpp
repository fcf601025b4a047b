// Joining a multicast group. Attaching a queue pair is not enough: on InfiniBand the subnet
// manager must route the group, and on RoCE the switches need IGMP. rdma_cm does both.
#include <arpa/inet.h>
#include <fcntl.h>

#include <stdexcept>

#include "check.h"
#include "ib_channel.h"

namespace ibsync {
namespace {

sockaddr_in ipv4_address(const std::string& text) {
  sockaddr_in address{};
  address.sin_family = AF_INET;
  if (inet_pton(AF_INET, text.c_str(), &address.sin_addr) != 1) {
    throw std::invalid_argument("not an IPv4 address: " + text);
  }
  return address;
}

sockaddr* generic(sockaddr_in& address) { return reinterpret_cast<sockaddr*>(&address); }

}  // namespace

void IBChannel::join(const std::string& local_ip, const std::string& group_ip,
                     Nanoseconds timeout_ns) {
  sockaddr_in local = ipv4_address(local_ip);
  group_address_ = ipv4_address(group_ip);
  group_events_.reset(check(rdma_create_event_channel(), "rdma_create_event_channel"));
  fcntl(group_events_->fd, F_SETFL, O_NONBLOCK);
  rdma_cm_id* id;
  check(rdma_create_id(group_events_.get(), &id, nullptr, RDMA_PS_UDP), "rdma_create_id");
  group_id_.reset(id);
  try {
    check(rdma_bind_addr(id, generic(local)), "rdma_bind_addr");
    if (!id->verbs || settings_.device != ibv_get_device_name(id->verbs->device) ||
        id->port_num != settings_.port) {
      throw std::system_error(EADDRNOTAVAIL, std::generic_category(), local_ip + " on this port");
    }
    // The group lies in the partition of the IPoIB interface, whatever unicast uses.
    const int pkey_index =
        ibv_get_pkey_index(context_.get(), settings_.port, id->route.addr.addr.ibaddr.pkey);
    open_queue(kMcast, pkey_index < 0 ? settings_.pkey_index : pkey_index);
    check(rdma_join_multicast(id, generic(group_address_), nullptr), "rdma_join_multicast");
    for (const Nanoseconds deadline_ns = monotonic_ns() + timeout_ns; !group_.handle;) {
      const Nanoseconds left_ns = deadline_ns - monotonic_ns();
      check(left_ns > 0 ? 0 : ETIMEDOUT, "rdma_join_multicast");
      pollfd events{group_events_->fd, POLLIN, 0};
      wait_for({&events, 1}, left_ns);
      check(handle_group_event(), "rdma_join_multicast");
    }
  } catch (...) {
    leave_group();
    rejoin_ns_ = kNever;
    group_id_.reset();
    queues_[kMcast].reset();
    throw;
  }
}

// On InfiniBand the subnet manager has set the group's rate, level and class, and only the user's
// own choices replace them. On RoCE the kernel has made them up: some leave the level and the class
// uninitialised, and older ones give no rate above 40 Gbit/s.
ibv_ah_attr IBChannel::mark_group_route(ibv_ah_attr route) const {
  if (!is_infiniband()) route.static_rate = IBV_RATE_MAX;
  if (!is_infiniband() || settings_.sl) route.sl = settings_.sl;
  if (!is_infiniband() || settings_.traffic_class) {
    route.grh.traffic_class = settings_.traffic_class;
  }
  return route;
}

// Returns the number of the error that keeps this rank out of the group, or 0.
int IBChannel::handle_group_event() {
  rdma_cm_event* received;
  if (rdma_get_cm_event(group_events_.get(), &received)) return 0;
  const rdma_cm_event event = *received;
  rdma_ack_cm_event(received);
  int error = 0;
  if (event.event == RDMA_CM_EVENT_MULTICAST_JOIN) {
    leave_group();
    const rdma_ud_param& group = event.param.ud;
    AddressHandles::Handle& handle = handles_->find(mark_group_route(group.ah_attr));
    error = handle.error();
    if (error) handle.use();  // So that the next join finds it made.
    if (!error) {
      ibv_qp* queue_pair = queues_[kMcast]->queue_pair();
      error = ibv_attach_mcast(queue_pair, &group.ah_attr.grh.dgid, group.ah_attr.dlid);
    }
    if (!error) {
      group_ = {&handle, group.qp_num, group.qkey};
      group_gid_ = group.ah_attr.grh.dgid;
      group_lid_ = group.ah_attr.dlid;
    }
  } else if (event.event == RDMA_CM_EVENT_MULTICAST_ERROR) {
    leave_group();  // As after a change of subnet manager. Meanwhile positions go by unicast.
    error = event.status < 0 ? -event.status : ECONNRESET;
  }
  if (error) rejoin_ns_ = monotonic_ns() + kSecond;
  return error;
}

void IBChannel::rejoin() {
  rdma_leave_multicast(group_id_.get(), generic(group_address_));
  const bool asked = rdma_join_multicast(group_id_.get(), generic(group_address_), nullptr) == 0;
  if (asked) incidents_.count("group_rejoins");
  rejoin_ns_ = asked ? kNever : monotonic_ns() + kSecond;
}

void IBChannel::leave_group() {
  if (group_.handle) ibv_detach_mcast(queues_[kMcast]->queue_pair(), &group_gid_, group_lid_);
  group_ = {};
}

}  // namespace ibsync
