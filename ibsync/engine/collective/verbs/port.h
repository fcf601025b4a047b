// An open RDMA port, which all of a rank's connections share.
#pragma once

#include <cstdlib>

#include "verbs/device.h"

namespace ibsync::collective {

struct Port {
  explicit Port(const Addressing& where);

  // An RC queue pair, or null with errno set. `inline_bytes` becomes no more than was granted.
  ibv_qp* create_reliable(ibv_cq* completions, uint32_t depth, uint32_t& inline_bytes) const;
  bool has_reliable_connections() const;  // EFA has none.
  ibv_ah_attr route_to(ibv_gid peer_gid, uint16_t peer_lid) const;

  const Addressing addressing;
  ibv_port_attr attributes{};
  ibv_gid gid{};
  Owned<ibv_context, ibv_close_device> context;
  Owned<ibv_pd, ibv_dealloc_pd> domain;
};

}  // namespace ibsync::collective
