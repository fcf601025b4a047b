#include "port.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstring>
#include <random>
#include <stdexcept>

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

Port::Address Port::address_of(const ibv_qp& queue_pair) const {
  const uint32_t sequence = std::random_device()() & 0xffffff;
  return {gid, queue_pair.qp_num, sequence, attributes.lid, uint8_t(attributes.active_mtu), 0, 0};
}

ibv_ah_attr Port::route_to(const Address& peer) const {
  ibv_ah_attr route{};
  route.dlid = peer.lid;
  route.sl = sl;
  route.port_num = number;
  route.grh.dgid = peer.gid;
  route.grh.sgid_index = gid_index;
  route.grh.hop_limit = 255;
  // InfiniBand goes by LID within a subnet. All else needs the routing header.
  route.is_global = attributes.link_layer != IBV_LINK_LAYER_INFINIBAND ||
                    attributes.flags & IBV_QPF_GRH_REQUIRED ||
                    route.grh.dgid.global.subnet_prefix != gid.global.subnet_prefix;
  return route;
}

std::string Port::encode(const Address& address) {
  return {reinterpret_cast<const char*>(&address), sizeof address};
}

Port::Address Port::decode(const std::string& bytes) {
  Address address;
  if (bytes.size() != sizeof address) throw std::invalid_argument("not a verbs address");
  std::memcpy(&address, bytes.data(), sizeof address);
  return address;
}

Resources::Resources(std::shared_ptr<Port> port, size_t bytes, int access, int completions)
    : port_(std::move(port)) {
  const size_t page_bytes = sysconf(_SC_PAGESIZE);
  bytes = (bytes + page_bytes - 1) / page_bytes * page_bytes;
  memory_.reset(check(static_cast<uint8_t*>(std::aligned_alloc(page_bytes, bytes)), "malloc"));
  region_.reset(check(ibv_reg_mr(port_->domain.get(), memory(), bytes, access), "ibv_reg_mr"));
  ibv_context* context = port_->context.get();
  events_.reset(check(ibv_create_comp_channel(context), "ibv_create_comp_channel"));
  fcntl(events_->fd, F_SETFL, O_NONBLOCK);
  completions_.reset(
      check(ibv_create_cq(context, completions, nullptr, events_.get(), 0), "ibv_create_cq"));
}

int Resources::arm() {
  check(ibv_req_notify_cq(completions(), 0), "ibv_req_notify_cq");
  return events_->fd;
}

void Resources::disarm() {
  ibv_cq* queue;
  void* unused;
  while (ibv_get_cq_event(events_.get(), &queue, &unused) == 0) ibv_ack_cq_events(queue, 1);
}

}  // namespace ibsync::collective
