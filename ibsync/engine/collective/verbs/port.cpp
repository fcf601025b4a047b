#include "port.h"

#include <algorithm>
#include <cerrno>

namespace ibsync::collective {

Port::Port(const Addressing& where) : addressing(where) {
  context.reset(open_device(where.device));
  check(ibv_query_port(context.get(), where.port, &attributes), "ibv_query_port");
  check(ibv_query_gid(context.get(), where.port, where.gid_index, &gid), "ibv_query_gid");
  domain.reset(check(ibv_alloc_pd(context.get()), "ibv_alloc_pd"));
}

ibv_qp* Port::create_reliable(ibv_cq* completions, uint32_t depth, uint32_t& inline_bytes) const {
  ibv_qp_init_attr wanted{};
  wanted.send_cq = wanted.recv_cq = completions;
  wanted.qp_type = IBV_QPT_RC;
  wanted.cap = {depth, depth, 1, 1, inline_bytes};
  ibv_qp* queue_pair = ibv_create_qp(domain.get(), &wanted);
  inline_bytes = std::min(inline_bytes, wanted.cap.max_inline_data);
  return queue_pair;
}

bool Port::has_reliable_connections() const {
  const Owned<ibv_cq, ibv_destroy_cq> completions(
      check(ibv_create_cq(context.get(), 2, nullptr, nullptr, 0), "ibv_create_cq"));
  uint32_t inline_bytes = 0;
  const Owned<ibv_qp, ibv_destroy_qp> trial(create_reliable(completions.get(), 1, inline_bytes));
  return trial || errno == ENOMEM || errno == EPERM;  // Those two speak of locked memory.
}

ibv_ah_attr Port::route_to(ibv_gid peer_gid, uint16_t peer_lid) const {
  // InfiniBand goes by LID within a subnet. All else needs the routing header.
  const bool is_global = attributes.link_layer != IBV_LINK_LAYER_INFINIBAND ||
                         attributes.flags & IBV_QPF_GRH_REQUIRED ||
                         peer_gid.global.subnet_prefix != gid.global.subnet_prefix;
  return addressing.route_to(peer_gid, peer_lid, is_global);
}

}  // namespace ibsync::collective
