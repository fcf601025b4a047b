// Tests of the code for rounded changes, and of the choice of precision: compression codes|choice.
#include <algorithm>
#include <cstdio>
#include <random>
#include <string_view>
#include <vector>

#include "async/protocol/code.h"
#include "async/protocol/precision.h"
#include "require.h"

namespace ibsync {
namespace {

void check_code(const std::vector<float>& values) {
  std::vector<uint8_t> code;
  require(encode(values.data(), values.size(), 16 * values.size() + 8, code), "no code was made");
  code.shrink_to_fit();  // So that the sanitizer sees a read past its end.
  std::vector<float> read(values.size());
  require(decode(Bytes(code), read.data(), read.size()), "a code was refused");
  require(read == values, "a code gave other values");
  if (code.empty()) return;
  const std::vector<uint8_t> cut(code.begin(), code.end() - 1);
  require(!decode(Bytes(cut), read.data(), read.size()), "a code passed without its last byte");
  std::vector<uint8_t> earlier{7};
  require(!encode(values.data(), values.size(), code.size() / 2, earlier), "a code had no room");
  require(earlier == std::vector<uint8_t>{7}, "a failed code left bytes behind");
}

void check_codes() {
  std::mt19937 random(0);
  for (const size_t count : {1, 3, 16, 63, 64, 65, 352, 1000, 2208}) {
    for (const unsigned percent_nonzero : {0, 1, 30, 70, 100}) {
      for (const int usual_bits : {1, 3, 7, 14, 24}) {
        for (const int rare_bits : {usual_bits, 24}) {
          std::vector<float> values(count);
          for (float& value : values) {
            const int most = (1 << (random() % 50 ? usual_bits : rare_bits)) - 1;
            const int multiple = random() % 4 ? 1 + random() % most : most;
            if (random() % 100 < percent_nonzero)
              value = multiple / (random() % 2 ? 1024.f : -1024);
          }
          check_code(values);
        }
      }
    }
  }
}

// Two ranks whose solvers step ten times a second. Rates are for each second.
struct Job {
  double weights, coding_weights;
  PrecisionChooser chooser{};
  Nanoseconds now_ns = 0;

  double bits_after(int seconds, double link_bits, bool is_long = false) {
    constexpr uint32_t kChunks = 10'000;
    for (; seconds; --seconds) {
      const Precision used = chooser.wish();
      const double bits = bits_per_weight(used);
      const double most = std::min(link_bits / bits, bits < 32 ? coding_weights : 1e12);
      const double carried = std::min(most, 10 * weights);
      const uint64_t bytes = carried * bits / 8;
      const Usage usage{.busy_ns = Nanoseconds(kSecond * carried / most),
                        .deltas = uint64_t(kChunks * carried / weights),
                        .bytes = bytes,
                        .received_bytes = bytes,
                        .least_queue_ns = 6 * kMillisecond,
                        .met_queue = true,
                        .chunks = kChunks,
                        .round_trip_ns = kMillisecond / 10,
                        .is_long = is_long};
      chooser.judge({usage}, used, kSecond / 10, now_ns += kSecond);
    }
    return bits_per_weight(chooser.wish());
  }
};

void check_choice() {
  require(Job{20e6, 1e9}.bits_after(60, 1e9) == 4, "a slow link did not get 4 bits");
  require(Job{20e6, 30e6}.bits_after(60, 1e9) == 4, "a slow core was taken for a slow link");
  Job job{20e6, 1e9};
  job.bits_after(60, 1e9);
  require(job.bits_after(10, 20e6) <= 0.5, "a link that became very slow was not followed");
  Job far{20e6, 1e9};
  far.bits_after(60, 1e9);
  require(far.bits_after(10, 100e6, true) <= 1, "a long path was judged by a near peer's rate");
}

}  // namespace
}  // namespace ibsync

int main(int, char** arguments) {
  std::string_view(arguments[1]) == "codes" ? ibsync::check_codes() : ibsync::check_choice();
  std::puts("sound");
}
