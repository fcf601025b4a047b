// An open RDMA port, which all of a rank's links share.
#pragma once

#include <cstdlib>

#include "verbs/device.h"

namespace ibsync::collective {

struct Port {
  // Where a queue pair is. Peers pass it to each other as bytes.
  struct [[gnu::packed]] Address {
    ibv_gid gid;
    uint32_t qp_number;
    uint32_t first_sequence;
    uint16_t lid;
    uint8_t mtu;  // An ibv_mtu.
    uint64_t ring;
    uint32_t ring_key;
  };

  Port(const std::string& device, uint8_t port_number, uint8_t gid_entry, uint8_t service_level,
       uint16_t pkey_entry);

  Address address_of(const ibv_qp& queue_pair) const;
  ibv_ah_attr route_to(const Address& peer) const;
  static std::string encode(const Address& address);
  static Address decode(const std::string& bytes);

  const uint8_t number;
  const uint8_t gid_index;
  const uint8_t sl;
  const uint16_t pkey_index;
  ibv_port_attr attributes{};
  ibv_gid gid{};
  Owned<ibv_context, ibv_close_device> context;
  Owned<ibv_pd, ibv_dealloc_pd> domain;
};

// Registered memory and a completion queue that can be slept on: what any link needs.
class Resources {
 public:
  Resources(std::shared_ptr<Port> port, size_t bytes, int access, int completions);

  Port& port() const { return *port_; }
  uint8_t* memory() const { return memory_.get(); }
  const ibv_mr& region() const { return *region_; }
  ibv_cq* completions() const { return completions_.get(); }
  int arm();  // Returns the descriptor that the next completion makes readable.
  void disarm();

 private:
  std::shared_ptr<Port> port_;
  Owned<uint8_t, std::free> memory_;
  Owned<ibv_mr, ibv_dereg_mr> region_;
  Owned<ibv_comp_channel, ibv_destroy_comp_channel> events_;
  Owned<ibv_cq, ibv_destroy_cq> completions_;
};

}  // namespace ibsync::collective
