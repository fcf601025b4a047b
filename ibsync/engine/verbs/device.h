// What every user of a verbs device needs.
#pragma once

#include <infiniband/verbs.h>

#include <memory>
#include <string>

#include "check.h"

namespace ibsync {

// Owns a verbs or rdma_cm object.
template <auto destroy>
struct Destroy {
  template <class Object>
  void operator()(Object* object) const {
    destroy(object);
  }
};
template <class Object, auto destroy>
using Owned = std::unique_ptr<Object, Destroy<destroy>>;

// Where a queue pair sends from, and how it marks packets. ibsync/channels/adapters.py chooses it.
struct Addressing {
  std::string device;
  uint8_t port;
  uint8_t gid_index;
  uint8_t sl;
  uint8_t traffic_class;  // On RoCE v2, the IP header's type-of-service byte.
  uint16_t pkey_index;

  ibv_ah_attr route_to(ibv_gid gid, uint16_t lid, bool is_global) const {
    ibv_ah_attr route{};
    route.dlid = lid;
    route.sl = sl;
    route.port_num = port;
    route.is_global = is_global;
    route.grh.dgid = gid;
    route.grh.sgid_index = gid_index;
    route.grh.hop_limit = 255;
    route.grh.traffic_class = traffic_class;
    return route;
  }
};

// Registers with relaxed ordering on PCIe, which kernels and devices that lack it ignore. It is
// safe for memory that is read only after its completion.
inline ibv_mr* register_memory(ibv_pd* domain, void* start, size_t bytes, unsigned access) {
  return check(ibv_reg_mr(domain, start, bytes, access | IBV_ACCESS_RELAXED_ORDERING),
               "ibv_reg_mr");
}

inline ibv_context* open_device(const std::string& name) {
  // On older kernels a fork, such as a data loader's, would otherwise corrupt registered pages.
  if (ibv_is_fork_initialized() == IBV_FORK_DISABLED) ibv_fork_init();
  const Owned<ibv_device*, ibv_free_device_list> devices(
      check(ibv_get_device_list(nullptr), "ibv_get_device_list"));
  for (ibv_device** device = devices.get(); *device; ++device) {
    if (name == ibv_get_device_name(*device)) {
      return check(ibv_open_device(*device), "ibv_open_device");
    }
  }
  throw std::system_error(ENODEV, std::generic_category(), "ibv_get_device_list");
}

inline void move_to(ibv_qp* queue_pair, ibv_qp_state state, ibv_qp_attr attributes, int fields) {
  attributes.qp_state = state;
  check(ibv_modify_qp(queue_pair, &attributes, IBV_QP_STATE | fields), "ibv_modify_qp");
}

}  // namespace ibsync
