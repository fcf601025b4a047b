// Lets an engine drive a channel that is written in Python. Each call takes the GIL.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <stdexcept>
#include <vector>

#include "channel.h"

namespace ibsync {

class PythonChannel : public Channel {
 public:
  // `mover` follows the protocol `DatagramMover` in _native.pyi.
  explicit PythonChannel(pybind11::object mover) : mover_(std::move(mover)) {}
  ~PythonChannel() override {
    pybind11::gil_scoped_acquire gil;
    mover_ = pybind11::object();
  }

  void set_peer(int slot, const std::string& address) override {
    with_gil([&] { mover_.attr("set_peer")(slot, pybind11::bytes(address)); });
  }

  void send(std::span<const Datagram> datagrams) override {
    with_gil([&] { mover_.attr("send")(to_python(datagrams)); });
  }

  bool receive(Receiver& receiver) override {
    std::vector<std::string> batch;
    with_gil([&] { batch = mover_.attr("receive")().cast<std::vector<std::string>>(); });
    for (const std::string& datagram : batch) {
      receiver.deliver({reinterpret_cast<const uint8_t*>(datagram.data()), datagram.size()});
    }
    return !batch.empty();
  }

  void wait(int doorbell_fd, Nanoseconds timeout_ns) override {
    with_gil([&] { mover_.attr("wait")(doorbell_fd, double(timeout_ns) / kSecond); });
  }

  static pybind11::list to_python(std::span<const Datagram> datagrams) {
    pybind11::list list;
    for (const Datagram& datagram : datagrams) {
      std::string whole(datagram.size(), 0);
      datagram.write(reinterpret_cast<uint8_t*>(whole.data()));
      list.append(pybind11::make_tuple(datagram.to, pybind11::bytes(whole)));
    }
    return list;
  }

 private:
  template <class Call>
  static void with_gil(Call call) {
    pybind11::gil_scoped_acquire gil;
    try {
      call();
    } catch (const pybind11::error_already_set& error) {
      throw std::runtime_error(pybind11::str(error.value()));
    }
  }

  pybind11::object mover_;
};

}  // namespace ibsync
