// An open RDMA port, which all of a rank's connections share.
#pragma once

#include <cstdlib>

#include "verbs/device.h"

namespace ibsync::collective {

struct Port {
  Port(const std::string& device, uint8_t port_number, uint8_t gid_entry, uint8_t service_level,
       uint16_t pkey_entry);

  // An RC queue pair, or null with errno set.
  ibv_qp* create_reliable(ibv_cq* completions, uint32_t depth, uint32_t inline_bytes) const;
  bool has_reliable_connections() const;  // EFA has none.
  ibv_ah_attr route_to(ibv_gid peer_gid, uint16_t peer_lid) const;

  const uint8_t number;
  const uint8_t gid_index;
  const uint8_t sl;
  const uint16_t pkey_index;
  ibv_port_attr attributes{};
  ibv_gid gid{};
  Owned<ibv_context, ibv_close_device> context;
  Owned<ibv_pd, ibv_dealloc_pd> domain;
};

}  // namespace ibsync::collective
