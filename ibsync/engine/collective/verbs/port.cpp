#include "port.h"

#include <cerrno>

namespace ibsync::collective {

Port::Port(const std::string& device, uint8_t port_number, uint8_t gid_entry, uint8_t service_level,
           uint16_t pkey_entry)
    : number(port_number), gid_index(gid_entry), sl(service_level), pkey_index(pkey_entry) {
  // On older kernels a fork, such as a data loader's, would otherwise corrupt registered pages.
  if (ibv_is_fork_initialized() == IBV_FORK_DISABLED) ibv_fork_init();
  context.reset(open_device(device));
  check(ibv_query_port(context.get(), number, &attributes), "ibv_query_port");
  check(ibv_query_gid(context.get(), number, gid_index, &gid), "ibv_query_gid");
  domain.reset(check(ibv_alloc_pd(context.get()), "ibv_alloc_pd"));
}

ibv_qp* Port::create_reliable(ibv_cq* completions, uint32_t depth, uint32_t inline_bytes) const {
  ibv_qp_init_attr wanted{};
  wanted.send_cq = wanted.recv_cq = completions;
  wanted.qp_type = IBV_QPT_RC;
  wanted.cap = {depth, depth, 1, 1, inline_bytes};
  return ibv_create_qp(domain.get(), &wanted);
}

bool Port::has_reliable_connections() const {
  const Owned<ibv_cq, ibv_destroy_cq> completions(
      check(ibv_create_cq(context.get(), 2, nullptr, nullptr, 0), "ibv_create_cq"));
  const Owned<ibv_qp, ibv_destroy_qp> trial(create_reliable(completions.get(), 1, 0));
  return trial || errno == ENOMEM || errno == EPERM;  // Those two speak of locked memory.
}

ibv_ah_attr Port::route_to(ibv_gid peer_gid, uint16_t peer_lid) const {
  ibv_ah_attr route{};
  route.dlid = peer_lid;
  route.sl = sl;
  route.port_num = number;
  route.grh.dgid = peer_gid;
  route.grh.sgid_index = gid_index;
  route.grh.hop_limit = 255;
  // InfiniBand goes by LID within a subnet. All else needs the routing header.
  route.is_global = attributes.link_layer != IBV_LINK_LAYER_INFINIBAND ||
                    attributes.flags & IBV_QPF_GRH_REQUIRED ||
                    route.grh.dgid.global.subnet_prefix != gid.global.subnet_prefix;
  return route;
}

}  // namespace ibsync::collective
