// What a measurement of bandwidth gives to bench/bandwidth.py.
#pragma once

#include <tuple>
#include <vector>

#include "channel.h"

namespace ibsync::collective {

// When each message was posted, when each was known to be through, and the share that arrived.
using Timing = std::tuple<std::vector<Nanoseconds>, std::vector<Nanoseconds>, double>;

}  // namespace ibsync::collective
