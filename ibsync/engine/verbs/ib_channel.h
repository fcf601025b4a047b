// RDMA verbs as a channel: one unreliable-datagram queue pair for unicast and one for multicast.
//
// Datagrams pass through small registered rings. The flat buffer itself is never registered, so
// the locked memory needed does not grow with the model.
#pragma once

#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

#include <map>
#include <memory>
#include <vector>

#include "channel.h"
#include "device.h"

namespace ibsync {

class IBChannel : public Channel {
 public:
  struct Settings : Addressing {
    uint32_t receive_depth;  // For each queue pair.
    uint32_t send_depth;     // For both together.
  };

  // What set_peer() takes; ibsync/channels/rdma.py writes it.
  struct [[gnu::packed]] Route {
    ibv_gid gid;
    uint32_t qp_number;
    uint16_t lid;
    uint8_t global;
  };

  explicit IBChannel(const Settings& settings);
  ~IBChannel() override;

  uint32_t qp_number() const { return ucast_->qp_num; }
  uint32_t mtu_bytes() const { return mtu_bytes_; }
  // Joins an IPv4 group through rdma_cm, from this port's IP address. Call it before any engine.
  void join(const std::string& local_ip, const std::string& group_ip, Nanoseconds timeout_ns);

  void set_peer(int slot, const std::string& address) override;
  void send(std::span<const Datagram> datagrams) override;
  bool receive(Receiver& receiver) override;
  void wait(int doorbell_fd, Nanoseconds timeout_ns) override;

 private:
  using QueuePair = Owned<ibv_qp, ibv_destroy_qp>;
  using AddressHandle = Owned<ibv_ah, ibv_destroy_ah>;
  using Memory = Owned<uint8_t, std::free>;

  struct Destination {
    ibv_ah* handle = nullptr;
    uint32_t qp_number = 0;
    uint32_t qkey = 0;
  };

  uint8_t* slot_memory(uint32_t slot) const { return memory_.get() + size_t{slot} * slot_bytes_; }
  QueuePair create_queue_pair(uint16_t pkey_index, uint32_t first_slot);
  void post_receives(ibv_qp* queue_pair, std::span<const uint32_t> slots);
  void reclaim_send_slots();
  size_t post_sends(std::span<const Datagram> datagrams);
  ibv_ah* address_handle(ibv_ah_attr attributes);
  int handle_group_event();
  void rejoin();
  void leave_group();

  Settings settings_;
  ibv_port_attr port_{};
  uint32_t mtu_bytes_ = 0;
  uint32_t slot_bytes_ = 0;

  // In the order of creation, so that each is destroyed before what it depends on.
  Owned<ibv_context, ibv_close_device> context_;
  Owned<ibv_pd, ibv_dealloc_pd> domain_;
  Memory memory_;  // The ucast receive ring, the mcast receive ring, then the send slots.
  Owned<ibv_mr, ibv_dereg_mr> region_;
  Owned<ibv_comp_channel, ibv_destroy_comp_channel> events_;
  Owned<ibv_cq, ibv_destroy_cq> receives_;
  Owned<ibv_cq, ibv_destroy_cq> sends_;
  // Kept to the end, since a handle must outlive every send that names it.
  std::map<std::string, AddressHandle> handles_;
  QueuePair ucast_;
  QueuePair mcast_;
  Owned<rdma_event_channel, rdma_destroy_event_channel> group_events_;
  Owned<rdma_cm_id, rdma_destroy_id> group_id_;

  sockaddr_in group_address_{};
  Destination group_;
  ibv_gid group_gid_{};
  uint16_t group_lid_ = 0;
  Nanoseconds rejoin_ns_ = kNever;
  std::vector<Destination> peers_;
  std::vector<uint32_t> free_send_slots_;
  bool armed_ = false;
  bool active_ = false;  // Whether a datagram has come or gone since the last wait.
  Nanoseconds active_ns_ = 0;
};

}  // namespace ibsync
