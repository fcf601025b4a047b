// A sealed UDP channel on loopback, for the native tests.
#pragma once

#include <arpa/inet.h>
#include <unistd.h>

#include "require.h"
#include "stand_in_cipher.h"
#include "async/io/sealed_channel.h"
#include "async/io/udp.h"

namespace ibsync {

inline std::shared_ptr<Channel> open_channel(uint16_t slot, std::string& address) {
  const int fd = socket(AF_INET, SOCK_DGRAM, 0);
  sockaddr_in name{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
  socklen_t bytes = sizeof name;
  auto* plain = reinterpret_cast<sockaddr*>(&name);
  require(!bind(fd, plain, bytes) && !getsockname(fd, plain, &bytes), "no socket");
  const std::string credential(Keyring::kCredentialBytes, char(slot));
  address = credential + "127.0.0.1 " + std::to_string(ntohs(name.sin_port));
  const auto channel = std::make_shared<UdpChannel>(fd, -1, "", slot);
  close(fd);
  const Ciphers ciphers{{stand_in_vector_cipher(), stand_in_vector_cipher()},
                        {stand_in_cipher(), stand_in_cipher()}};
  const auto keys = std::make_shared<Keyring>(ciphers, 7, credential);
  return std::make_shared<SealedChannel>(channel, keys, slot);
}

}  // namespace ibsync
