// RDMA verbs as a channel: one unreliable-datagram queue pair for unicast and one for multicast.
//
// Datagrams pass through small registered rings. The flat buffer itself is never registered, so
// the locked memory needed does not grow with the model.
//
// It outlives a port that goes down, a failed request, and a new LID, GID index or subnet manager.
// Meanwhile datagrams are lost. It throws only if the adapter is gone.
#pragma once

#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
#include <sys/mman.h>

#include <memory>
#include <optional>
#include <vector>

#include "address_handles.h"
#include "channel.h"
#include "datagram_queue.h"
#include "device.h"
#include "incidents.h"

namespace ibsync {

class IBChannel : public Channel {
 public:
  struct Settings : Addressing {
    uint32_t receive_depth;  // For each queue pair.
    uint32_t send_depth;     // Likewise. A power of two.
    bool signals_all;        // EFA refuses a send that is not signalled.
  };

  // What set_peer() takes; ibsync/channels/rdma.py writes it.
  struct [[gnu::packed]] Route {
    ibv_gid gid;
    uint32_t qp_number;
    uint16_t lid;
    uint8_t global;
  };

  // The rings lie on the NUMA node of the calling thread.
  explicit IBChannel(const Settings& settings);
  ~IBChannel() override;

  uint32_t qp_number() const { return queues_[kUcast]->queue_pair()->qp_num; }
  uint32_t mtu_bytes() const { return shape_.mtu_bytes; }
  Incidents& incidents() { return incidents_; }
  // Joins an IPv4 group through rdma_cm, from this port's IP address. Call it before any engine.
  void join(const std::string& local_ip, const std::string& group_ip, Nanoseconds timeout_ns);

  void set_peer(int slot, const std::string& address) override;
  void send(std::span<const Datagram> datagrams) override;
  bool receive(Receiver& receiver) override;
  void wait(int doorbell_fd, Nanoseconds timeout_ns) override;
  void confirm_sender(int slot) override;

 private:
  enum { kUcast, kMcast };

  struct Unmap {
    size_t bytes;
    void operator()(uint8_t* start) const { munmap(start, bytes); }
  };

  struct Destination {
    AddressHandles::Handle* handle = nullptr;
    uint32_t qp_number = 0;
    uint32_t qkey = 0;
  };

  struct Peer {
    Route given{};
    uint16_t lid = 0;  // That from which it last sent.
    Destination destination;
  };

  bool is_infiniband() const { return port_.link_layer == IBV_LINK_LAYER_INFINIBAND; }
  void open_queue(int index, uint16_t pkey_index);
  void route(Peer& peer, uint16_t lid);
  bool make_room(DatagramQueue& queue);
  int poll_sends();

  // In ib_upkeep.cpp.
  void keep_up();
  void read_events();
  void follow_port();
  std::optional<uint8_t> find_own_gid() const;

  // In ib_group.cpp.
  ibv_ah_attr mark_group_route(ibv_ah_attr route) const;
  int handle_group_event();
  void rejoin();
  void leave_group();

  Settings settings_;
  ibv_port_attr port_{};
  std::optional<ibv_gid_entry> own_gid_;  // On RoCE, where it can move within the table.
  DatagramQueue::Shape shape_{};
  Incidents incidents_;

  // In the order of creation, so that each is destroyed before what it depends on.
  Owned<ibv_context, ibv_close_device> context_;
  Owned<ibv_pd, ibv_dealloc_pd> domain_;
  std::unique_ptr<uint8_t, Unmap> memory_{nullptr, {0}};  // Each queue's rings.
  Owned<ibv_mr, ibv_dereg_mr> region_;
  Owned<ibv_comp_channel, ibv_destroy_comp_channel> events_;
  Owned<ibv_cq, ibv_destroy_cq> receives_;
  Owned<ibv_cq, ibv_destroy_cq> sends_;
  std::optional<AddressHandles> handles_;  // A handle must outlive every send that names it.
  std::optional<DatagramQueue> queues_[2];
  Owned<rdma_event_channel, rdma_destroy_event_channel> group_events_;
  Owned<rdma_cm_id, rdma_destroy_id> group_id_;

  sockaddr_in group_address_{};
  Destination group_;
  ibv_gid group_gid_{};
  uint16_t group_lid_ = 0;
  std::vector<Peer> peers_;
  uint16_t sender_lid_ = 0;  // Of the datagram that is being delivered.

  Nanoseconds upkeep_ns_ = 0;  // When each of these is next due.
  Nanoseconds follow_port_ns_ = kNever;
  Nanoseconds rejoin_ns_ = kNever;
  bool is_up_ = true;
  bool has_lost_gid_ = false;
  bool is_stalled_ = false;  // A send ring has filled up, and nothing has left since.
  bool armed_ = false;
  bool active_ = false;  // Whether a datagram has come or gone since the last wait.
  Nanoseconds active_ns_ = 0;
};

}  // namespace ibsync
