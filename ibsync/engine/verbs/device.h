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

inline ibv_context* open_device(const std::string& name) {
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
